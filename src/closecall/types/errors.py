"""Errors that are the user's to fix."""


class Error(Exception):
    """Bad usage or input. The message names the cause and the way out."""


class SideError(Error):
    """User code raised. The original exception, with its traceback, is `__cause__`."""
