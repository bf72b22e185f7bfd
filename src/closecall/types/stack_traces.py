"""Reading the stack traces that tracers and exporters leave on a graph's nodes."""

import re
from collections.abc import Callable

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


def user_frames(
    stack_trace: str | None, in_torch: Callable[[str], object]
) -> list[tuple[str, str, str]]:
    """File, line and function of each frame outside torch; of all frames if there is none."""
    frames = _FRAME.findall(stack_trace or "")
    return [frame for frame in frames if not in_torch(frame[0])] or frames
