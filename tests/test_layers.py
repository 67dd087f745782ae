"""The import rules of docs/architecture.md."""

import ast
import re

import pytest

from tests.samples import PROJECT_ROOT

PACKAGE = PROJECT_ROOT / "lit_vision"
LAYERS = [
    "__main__",
    "__init__",
    "commands",
    "experiments",
    "reporting",
    "inference",
    "config",
    "modules",
    "callbacks",
    "training",
    "checkpoint",
    "metrics",
    "optim",
    "data",
    "nets",
    "support",
]


def find_imported_layers(code, package_parts):
    """Return the layers that `code` imports, by a statement at any depth or by a string argument."""
    names = []
    tree = ast.parse(code)
    if package_parts == ("callbacks",):  # a callback may annotate the model that it receives
        tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent_parts = (
                ["lit_vision", *package_parts][: len(package_parts) + 2 - node.level] if node.level else []
            )
            names += [
                ".".join([*parent_parts, *filter(None, [node.module]), alias.name]) for alias in node.names
            ]
        elif isinstance(node, ast.Call) and re.search("import|resolve_name", ast.unparse(node.func)):
            names += re.findall(r"lit_vision[\w.]*", ast.unparse(node))
    top_level_names = [[*name.split("."), ""][1] for name in names if name.split(".")[0] == "lit_vision"]
    return {name if name in LAYERS else "__init__" for name in top_level_names}


@pytest.mark.parametrize(
    ("code", "layer"),
    [
        ("import lit_vision.callbacks.ema as ema", "callbacks"),
        ("from lit_vision import callbacks", "callbacks"),
        ("def import_lazily():\n    from ..callbacks.ema import EMA", "callbacks"),
        ("from .. import callbacks", "callbacks"),
        ("import_module('lit_vision.callbacks.ema')", "callbacks"),
        ("from lit_vision import Classifier", "__init__"),
    ],
)
def test_find_imported_layers_detects_every_import_form(code, layer):
    assert find_imported_layers(code, ["data"]) == {layer}


def test_layers_import_only_lower_layers():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).parts
        layer_index = LAYERS.index(parts[0].removesuffix(".py"))
        for layer in find_imported_layers(path.read_text(encoding="utf-8"), parts[:-1]):
            assert LAYERS.index(layer) >= layer_index, f"{path} imports {layer}"


def test_only_lightning_compat_accesses_private_lightning_state():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "support/lightning_compat.py"}:
        match = re.search(
            r"(trainer|strategy)\._|fit_loop|unittest|__class__ =|model: Any",
            path.read_text(encoding="utf-8"),
        )
        assert not match, f"{path}: {match[0]}"
