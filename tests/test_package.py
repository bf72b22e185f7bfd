"""The package's structure, and that it runs outside the checkout."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import closecall

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "closecall"
MAY_IMPORT = {
    "model": set(),
    "shadow": {"model"},
    "files": {"model"},
    "judge": {"model"},
    "render": {"model"},
    "sides": {"model", "shadow", "files"},
    "studies": {"model", "shadow", "files", "judge", "render", "sides"},
    "cli": {"model", "render", "studies"},
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        yield from (name.split(".")[1] for name in names if name.startswith("closecall."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    for path in (SOURCE / package).rglob("*.py"):
        assert set(imported_packages(path)) <= {package, *MAY_IMPORT[package]}, path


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
