"""The modules as a tree, each with its last value and the worst of its tensors."""

from dataclasses import dataclass, field

from closecall.types.finding import Finding, Verdict, worst_verdict
from closecall.types.pictures import Point
from closecall.types.trace import is_argument

# A name with more parts than this is no module path, and would nest too deep to read.
_DEEPEST = 12
# More siblings than this are folded into ranges, which a browser need not lay out.
_SIBLINGS = 50


@dataclass
class Branch:
    name: str
    children: dict[str, "Branch"] = field(default_factory=dict)
    # The last value that it, or a module in it, made in the forward pass.
    point: Point | None = None
    tensors: int = 0
    verdict: Verdict | None = None
    open: bool = False
    blamed: bool = False

    def path(self, module: str) -> list["Branch"]:
        found = [self]
        for part in module.split(".", _DEEPEST):
            children = found[-1].children
            found.append(children.get(part) or children.setdefault(part, Branch(part)))
        return found

    def take(self, tensors: int, verdict: Verdict | None) -> None:
        self.tensors += tensors
        if verdict and verdict is not self.verdict:
            self.verdict = worst_verdict((verdict, self.verdict or verdict))


def module_tree(finding: Finding) -> Branch | None:
    root = Branch("")
    for point in finding.pictures.modules:
        for branch in root.path(point.module) if point.module else ():
            branch.point = point
    for tensor in finding.tensors:
        module = tensor.name.partition(" + ")[0].rpartition(".")[0]
        if module and tensor.kind != "output" and not is_argument(module):
            for branch in root.path(module):
                branch.take(1, tensor.verdict)
    if not root.children:
        return None
    if finding.culprit and finding.culprit.module:
        *outer, culprit = root.path(finding.culprit.module)
        culprit.blamed = True
        for branch in outer:
            branch.open = True
    only = root
    while len(only.children) == 1:
        (only,) = only.children.values()
        only.open = True
    _fold_ranges(root)
    return root


def _fold_ranges(branch: Branch) -> None:
    children = list(branch.children.values())
    for child in children:
        _fold_ranges(child)
    while len(children) > _SIBLINGS:
        starts = range(0, len(children), _SIBLINGS)
        children = [_range(children[start : start + _SIBLINGS]) for start in starts]
    branch.children = {child.name: child for child in children}


def _range(members: list[Branch]) -> Branch:
    if len(members) == 1:
        return members[0]
    first, last = members[0].name.partition(" … ")[0], members[-1].name.rpartition(" … ")[2]
    folded = Branch(f"{first} … {last}", {member.name: member for member in members})
    for member in members:
        folded.point = member.point or folded.point
        folded.open |= member.open or member.blamed
        folded.take(member.tensors, member.verdict)
    return folded
