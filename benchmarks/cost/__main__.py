"""Print what a whole `compare` costs."""

import argparse

from benchmarks.cost.parts import billion, folders, growth, large, models, seven_billion, small

if __name__ == "__main__":
    usual = {part.__name__: part for part in (models, small, growth, large, billion, folders)}
    # It writes 28 GB of temporary files, so it runs only when it is named.
    parts = usual | {"seven_billion": seven_billion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="all but seven_billion, if none is named")
    chosen = parser.parse_args().parts or usual
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(parts)}")
    for name in chosen:
        for line in parts[name]():
            print(line, flush=True)
        print()
