"""`closecall demo`."""

import json

import closecall
from closecall.cli.output import JsonOption, show


def demo(as_json: JsonOption = False) -> None:
    """Compare a harmless pair, and a bug that allclose cannot see."""
    from closecall.cli import demo_models

    reports = []
    for title, case in demo_models.pairs():
        report = closecall.compare(**case)
        reports.append(report.to_dict())
        if not as_json:
            print(f"{title}\n{demo_models.allclose_says(**case)}\n")
            show(report)
            print()
    if as_json:
        print(json.dumps(reports, indent=2))
