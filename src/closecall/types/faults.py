"""A fault that shows while one side runs, with no need for a comparison."""

from closecall.types.errors import SideError
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.roles import REFERENCE, ROLES


class MemoryFault(SideError):
    """A kernel's access has no defined result. The run was stopped before it was made."""

    def __init__(self, role: str, culprit: Culprit, cause: str) -> None:
        super().__init__(role, culprit, cause)
        self.role, self.culprit, self.cause = role, culprit, cause

    def __str__(self) -> str:
        return f"In the {self.role}, the kernel {self.cause} ({self.culprit.source})."

    @property
    def finding(self) -> Finding:
        """A faulty reference says nothing about the candidate."""
        return Finding(
            verdict=Verdict.INCONCLUSIVE if self.role == ROLES[REFERENCE] else Verdict.DIFFERENT,
            summary=f"A kernel of the {self.role} has a memory fault, so its result is undefined.",
            culprit=self.culprit,
            cause=self.cause,
            advice=("check the mask and the offsets on this line, and the grid of the launch",),
        )
