"""The package's structure, and that it runs outside the checkout."""

import ast
import functools
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import closecall

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "closecall"
PACKAGES = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
CORE = {"types", "measure", "host", "shadow", "align", "judge", "workers", "report"}
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


@functools.cache
def imports(module):
    """Our modules that it imports, also inside functions and for types."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(name if name in MODULES else node.module for name in inner)
    return found & MODULES.keys()


def may_import(package):
    """As the table in the architecture page has it."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    (allowed,) = re.findall(rf"^\| `{package}` \|.*\|(.*)\|$", page, re.MULTILINE)
    if allowed.strip() == "any":
        return {*PACKAGES, "public"}
    return {package, *re.findall(r"`(\w+)`", allowed), *(CORE if "core" in allowed else ())}


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_go_one_way(package):
    for module in MODULES:
        if f"{module}.".startswith(f"closecall.{package}."):
            used = {f"{name}.public".split(".")[1] for name in imports(module)}
            assert used <= may_import(package), module


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({module: imports(module) for module in MODULES}).prepare()


def test_every_public_name_loads():
    assert all(getattr(closecall, name) is not None for name in closecall.__all__)


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs(tmp_path, route):
    checkout, target = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--wheel", checkout)
        source = next((checkout / "dist").glob("*.whl"))
    else:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
            run("git", *step, cwd=checkout)
        source = f"git+{checkout.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, source)
    shutil.rmtree(checkout)
    assert (target / "closecall" / "py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(target)}
    shown = run(target / "bin" / "closecall", "demo", "--json", env=environment, cwd=tmp_path)
    assert '"verdict": "different"' in shown
    assert str(target) in shown
