"""Code given by import path: locate its source, fingerprint it, and import it.

A top-level module is searched in the standard library, in the installed packages, in the method's
`module_dir`, and then in the rest of `sys.path`.
"""

import ast
import importlib
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distribution, packages_distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lwrdg_cli.errors import UserError, suggest_name
from lwrdg_cli.file_io import compute_digest

_PACKAGE_NAME = __name__.partition(".")[0]
# These need no call of `packages_distributions`, which reads the file list of every installed package.
_DISTRIBUTION_NAMES = {
    "sklearn": "scikit-learn",
    "numpy": "numpy",
    "scipy": "scipy",
    "pandas": "pandas",
    _PACKAGE_NAME: "lwrdg",
}

_get_distributions = cache(packages_distributions)
# The paths and digest of each user module that this process has imported.
_imported_modules: dict[str, tuple[list[Path], str]] = {}


def is_import_path(text: str) -> bool:
    """Return whether `text` has the form `module.name`."""
    return "." in text and all(part.isidentifier() for part in text.split("."))


def get_import_path(value: Any, key: str) -> Any:
    """Return the import path of `value` if it is callable, and otherwise `value`. Errors name `key`."""
    if not callable(value):
        return value
    module_name = getattr(value, "__module__", "")
    name = getattr(value, "__qualname__", "")
    if module_name == "__main__" or getattr(sys.modules.get(module_name), name, None) is not value:
        raise UserError(
            f"{key} {name or value!r} has no import path, which worker processes and the result store need; "
            "define it at the top level of a module, and import it from there"
        )
    return f"{module_name}.{name}"


def compute_fingerprint(import_path: str, module_dir: Path | None) -> dict[str, str]:
    """Map each top-level module that `import_path` needs to its release version or a digest of its source.

    The imports of user modules are followed, so that an edit of a helper module counts too. No code is run.
    """
    root = import_path.partition(".")[0]
    if root in sys.stdlib_module_names:
        raise UserError(f"cannot import {import_path}: {root!r} is a standard library module; rename yours")
    if not _locate_module(root, module_dir):
        alternative = f" or put {root}.py in {module_dir}" if module_dir else ""
        raise UserError(f"cannot import {import_path}: there is no module {root!r}; install it{alternative}")
    fingerprint: dict[str, str] = {}
    stack = [root]
    while stack:
        name = stack.pop()
        if name in fingerprint or not (paths := _locate_module(name, module_dir)):
            continue
        if _is_library(name, paths):
            fingerprint[name] = get_library_version(name) if _is_released(name) else _hash_sources(paths)
        else:
            fingerprint[name] = _hash_sources(paths)
            stack += [imported.partition(".")[0] for imported in _iter_imports(paths)]
    return dict(sorted(fingerprint.items()))


def has_nested_seeds(modules: Collection[str], module_dir: Path | None) -> bool:
    """Return whether `modules` use CatBoost or a splitter, whose seeds `get_params` does not list."""
    imported_names = _iter_imports(_locate_user_modules(modules, module_dir))
    return "catboost" in modules or any(name.startswith("sklearn.model_selection") for name in imported_names)


def find_source_files(import_path: str, module_dir: Path) -> list[Path]:
    """Return the files in `module_dir` that the fingerprint of `import_path` covers."""
    paths = _locate_user_modules(compute_fingerprint(import_path, module_dir), module_dir)
    return [file for file in _list_sources(paths) if file.is_relative_to(module_dir.resolve())]


@cache
def get_library_version(module: str) -> str:
    """Return the versions of the distributions that provide the top-level `module`."""
    names = [_DISTRIBUTION_NAMES[module]] if module in _DISTRIBUTION_NAMES else _get_distributions()[module]
    return " ".join(sorted({version(name) for name in names}))


def import_object(import_path: str, module_dir: Path | None) -> Any:
    """Import the object that `import_path` names, from its current source."""
    importlib.invalidate_caches()
    _invalidate_edited_modules(compute_fingerprint(import_path, module_dir), module_dir)
    if module_dir is not None and find_source_files(import_path, module_dir):
        _finder.set_directory(module_dir)
    module_name, _, name = import_path.rpartition(".")
    # Python reuses bytecode if the source has the same size and mtime second, which would hide a quick edit.
    previous_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {module_name}: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = previous_setting
    if not hasattr(module, name):
        root = import_path.partition(".")[0]
        if module_dir and (module_dir / f"{root}.py").exists() and not _find_user_spec(root, module_dir):
            raise UserError(f"cannot import {import_path}: {root!r} is an installed package; rename yours")
        public_names = [attribute for attribute in dir(module) if not attribute.startswith("_")]
        raise UserError(f"{module_name} has no {name!r}; {suggest_name(name, public_names)}")
    return getattr(module, name)


class _ModuleDirectoryFinder:
    """Finds the user's modules in `module_dir`, which would shadow libraries at the start of `sys.path`."""

    module_dir: Path | None = None

    def set_directory(self, module_dir: Path) -> None:
        """Search `module_dir` from now on, for pickle and for imports inside the user's functions too."""
        self.module_dir = module_dir.resolve()
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        if str(self.module_dir) not in sys.path:
            sys.path.append(str(self.module_dir))  # for a model's child processes, which have no such finder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return _find_user_spec(name, self.module_dir) if path is None else None


_finder = _ModuleDirectoryFinder()


def _find_user_spec(module: str, module_dir: Path | None) -> ModuleSpec | None:
    """Return the spec of the top-level `module` in `module_dir`, unless a library has that name."""
    if module_dir is None or module in sys.stdlib_module_names or module == _PACKAGE_NAME:
        return None
    spec = PathFinder.find_spec(module, [str(module_dir.resolve())])
    if spec is None or PathFinder.find_spec(module, [entry for entry in sys.path if _is_installed(entry)]):
        return None
    if spec.origin is None:  # a plain directory, over which any module takes precedence
        if (other := PathFinder.find_spec(module)) and other.origin:
            return None
        spec.submodule_search_locations = [str(module_dir.resolve() / module)]
    return spec


def _invalidate_edited_modules(fingerprint: dict[str, str], module_dir: Path | None) -> None:
    """Unload all user modules if any has changed, since the others may hold names from it."""
    states = {
        name: (paths, digest)
        for name, digest in fingerprint.items()
        if not _is_library(name, paths := _locate_module(name, module_dir))
    }
    if any(_imported_modules.get(name, state) != state for name, state in states.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] in _imported_modules]:
            del sys.modules[name]
        _imported_modules.clear()
    _imported_modules.update(states)


def _locate_module(module: str, module_dir: Path | None) -> list[Path]:
    """Return the file or the directories of a top-level module; none if it is absent or part of Python."""
    if module in sys.stdlib_module_names or module == "__main__":
        return []
    spec = _find_user_spec(module, module_dir) or find_spec(module)
    if spec is None:
        return []
    return [Path(path) for path in spec.submodule_search_locations or [spec.origin or ""] if path]


def _locate_user_modules(modules: Collection[str], module_dir: Path | None) -> list[Path]:
    paths_by_name = {name: _locate_module(name, module_dir) for name in modules}
    return [path for name, paths in paths_by_name.items() if not _is_library(name, paths) for path in paths]


def _is_library(module: str, paths: list[Path]) -> bool:
    return _is_installed(paths[0]) or module == _PACKAGE_NAME


def _is_installed(path: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


@cache
def _is_released(module: str) -> bool:
    """Return whether a version identifies the code, which is false if installed from a directory or git."""
    if module in _DISTRIBUTION_NAMES:
        return True
    names = _get_distributions().get(module, [])
    return bool(names) and not any(distribution(name).read_text("direct_url.json") for name in names)


def _list_sources(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]


def _hash_sources(paths: list[Path]) -> str:
    parts = (file.name.encode() + sha256(file.read_bytes()).digest() for file in _list_sources(paths))
    return compute_digest(b"".join(parts))


def _iter_imports(paths: list[Path]) -> Iterator[str]:
    for file in _list_sources(paths):
        with suppress(SyntaxError, ValueError):  # `import_object` reports it, if the file is ever imported
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)
