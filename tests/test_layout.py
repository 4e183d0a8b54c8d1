"""The direction of imports, and what importing the library and the benchmarks may touch."""

import ast
import sys
from pathlib import Path

import pytest

from benchmarks.tables import PAGES, render_page
from tests.helpers import run_command

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "nnunet_mlm"
# From the bottom up, as in docs/architecture.md. A package imports only those before it.
LAYERS = [
    "errors",
    "migrations",
    "runtime",
    "config",
    "geometry",
    "labels",
    "io",
    "metrics",
    "networks",
    "training",
    "transforms",
    "data",
    "inference",
    "prior",
    "quality",
    "postprocessing",
    "adaptation",
    "reporting",
    "nnunet",
    "workflows",
    "cli",
    "__main__",
]
PRIVATE_BY_CONVENTION = {"_replace", "_asdict", "_fields"}  # Public methods of named tuples.
PROCESS_STATE_SCRIPT = """
import gc, logging, os, pkgutil, sys, importlib
import nnunetv2.run.run_training, nnunetv2.inference.predict_from_raw_data

def get_state():
    logger = logging.getLogger("nnunet_mlm")
    return dict(os.environ), sys.excepthook, gc.isenabled(), gc.get_freeze_count(), logger.level, [*logger.handlers]

before = get_state()
import nnunet_mlm
for module in pkgutil.walk_packages(nnunet_mlm.__path__, "nnunet_mlm."):
    if module.name != "nnunet_mlm.__main__":
        importlib.import_module(module.name)
assert get_state() == before
"""


def walk_nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def list_imports(path):
    """Return each imported name with its module, such as `nnunet_mlm.io.files.read_json`."""
    return [
        f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in walk_nodes(path)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def get_layer(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def list_private_names(path):
    """Return the private names that a file imports, or reads from anything but `self` and `cls`."""
    attributes = [
        node.attr
        for node in walk_nodes(path)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls")
    ]
    names = [*attributes, *(part for name in list_imports(path) for part in name.split("."))]
    return {name for name in names if name.startswith("_") and not name.endswith("__")} - PRIVATE_BY_CONVENTION


def test_only_one_package_imports_nnunet():
    paths = [path for path in PACKAGE.rglob("*.py") if any(name.startswith("nnunetv2") for name in list_imports(path))]
    assert set(map(get_layer, paths)) == {"nnunet"}


def test_imports_point_down():
    upward = [
        (path.name, name)
        for path in PACKAGE.rglob("*.py")
        if path != PACKAGE / "__init__.py"
        for name in list_imports(path)
        if name.startswith("nnunet_mlm.") and LAYERS.index(name.split(".")[1]) > LAYERS.index(get_layer(path))
    ]
    assert upward == []


def test_benchmarks_use_no_private_name_and_patch_nothing():
    paths = list((ROOT / "benchmarks").rglob("*.py"))
    assert paths
    assert {path.name: names for path in paths if (names := list_private_names(path))} == {}
    assert [name for path in paths for name in list_imports(path) if name.startswith("unittest")] == []


def test_importing_the_library_changes_no_process_state():
    run_command([sys.executable, "-c", PROCESS_STATE_SCRIPT])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_show_the_stored_benchmark_results(page):
    assert "<!-- table: " in page.read_text()
    assert page.read_text() == render_page(page), "Run `python -m benchmarks.tables`."
