"""Imports run one way, so each layer can be read without those above it."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import lwrdg_cli

PACKAGE = Path(lwrdg_cli.__file__).parent
# A module may import from its own layer and from those below it.
LAYERS = [
    "__main__",
    "cli",
    "api",
    "report",
    "report.render",
    "persistence",
    "experiment",
    "methods",
    "models",
    "splitters",
    "metrics",
    "datasets",
    "engine",
    "file_io",
    "resources",
    "errors",
]
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def iter_imports(path):
    """Yield the package modules that the file at `path` imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lwrdg_cli."):
            module = node.module.removeprefix("lwrdg_cli.")
            for name in (f"{module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else module


def get_layer_index(module):
    return max(depth for depth, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


IMPORTS = {module: set(iter_imports(path)) for module, path in FILES.items()}


def test_imports_follow_layer_order():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert len(pairs) > 100
    assert [pair for pair in pairs if get_layer_index(pair[1]) < get_layer_index(pair[0])] == []


def test_imports_have_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == set(FILES)
