"""Print what a whole `compare` costs."""

import argparse

from benchmarks.cost.parts import billion, folders, growth, large, models, small

if __name__ == "__main__":
    parts = {part.__name__: part for part in (models, small, growth, large, billion, folders)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="all of them, if none is named")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    for name in chosen:
        for line in parts[name]():
            print(line, flush=True)
        print()
