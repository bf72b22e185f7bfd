"""Takes the screenshot that the README shows: distilgpt2 with the wrong GELU in one block.

python -m tests.report.picture docs/report.png
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import closecall
from examples.distilgpt2_attention import case
from tests.report.browser import launch

WIDTH, MARGIN = 1000, 12


def photograph(report, target):
    """The page's top, down to the end of its first chart."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report.save(saved := Path(folder, "report.html"))
        size = {"width": WIDTH, "height": WIDTH}
        page = launch(playwright).new_page(viewport=size, device_scale_factor=1.25)
        page.goto(saved.as_uri())
        chart = page.locator(".chart").first.bounding_box()
        edge = chart["x"] - MARGIN
        height = chart["y"] + chart["height"] + MARGIN - edge
        clip = {"x": edge, "y": edge, "width": WIDTH - 2 * edge, "height": height}
        page.screenshot(path=target, clip=clip, full_page=True)


if __name__ == "__main__":
    arguments = case(fault="gelu", dtype="bfloat16")
    arguments["candidate"].eval()
    photograph(closecall.compare(**arguments, select=lambda output: output.logits), sys.argv[1])
