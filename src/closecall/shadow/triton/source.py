"""A kernel's source as Python code that means what Triton's compiler takes it to mean."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType
from typing import Any

from closecall.shadow.places import FILES_RUN

# The names under which the code expects its helpers.
ASSIGNED, BOTH, EITHER, NEGATED = (f"__closecall_{n}__" for n in ("assign", "and", "or", "not"))


@functools.lru_cache(maxsize=1024)
def code_of(function: Callable[..., Any]) -> CodeType:
    """It has the original's file and line numbers. What the original closes over is global."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    tree = ast.increment_lineno(ast.fix_missing_locations(_Rewriter().visit(tree)), first - 1)
    FILES_RUN.add(file := function.__code__.co_filename)
    module = compile(tree, file, "exec")
    return [constant for constant in module.co_consts if isinstance(constant, CodeType)][-1]


def _call(name: str, at: ast.expr, *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), list(arguments), []), at)


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """A number that is assigned to a name becomes a tensor."""
        self.generic_visit(node)
        node.value = _call(ASSIGNED, node.value, node.value)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        """`a and b` works lane by lane. Triton's interpreter takes it for `b`, and loses a mask."""
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, value) for value in node.values)
        return _call(BOTH if isinstance(node.op, ast.And) else EITHER, node, *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(NEGATED, node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        pairs = zip((node.left, *node.comparators), node.ops, node.comparators, strict=False)
        links: list[ast.expr] = [ast.Compare(left, [op], [right]) for left, op, right in pairs]
        return self.visit_BoolOp(ast.copy_location(ast.BoolOp(ast.And(), links), node))
