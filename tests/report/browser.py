"""The system's Chromium, without a window."""

import shutil

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def launch(playwright):
    return playwright.chromium.launch(executable_path=CHROMIUM)
