"""The user's own Python files beside a plan: a model factory, a loss or a strategy.

The plan's folder never joins `sys.path`. Its files load as members of a private package, so a
user's `dp.py` and our `dp` each stay what their importers expect, and only the files that
`source_files` lists for approval can run.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.abc
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from veilfed.errors import VeilfedError

MAX_SOURCE_BYTES = 16 * 2**20
_PREFIX = "_veilfed_user_"


def check_reference(reference: str) -> str:
    module, _, name = reference.partition(":")
    if module.endswith(".py"):
        raise ValueError('leave out ".py", as in "my_models:build"')
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError('write it as "module:name", such as "my_models:build"')
    return reference


def source_files(folder: Path, reference: str) -> dict[str, Path]:
    """By module name: the file that "module:name" means, and all it imports from the folder."""
    try:
        first = check_reference(reference).partition(":")[0]
    except ValueError as error:
        raise VeilfedError(f"Cannot load {reference!r}: {error}.") from None
    if _file_of(folder, first) is None:
        expected = folder.joinpath(*first.split(".")).with_suffix(".py")
        raise VeilfedError(
            f"The plan names {reference!r}, but {expected} does not exist. "
            "Put the file beside the plan."
        )
    found: dict[str, Path] = {}
    waiting = [first]
    while waiting:
        name = waiting.pop()
        if "." in name:
            waiting.append(name.rpartition(".")[0])
        if name not in found and (path := _file_of(folder, name)):
            found[name] = path
            waiting += _imported_names(name, path)
    return dict(sorted(found.items()))


def load_reference(folder: Path, reference: str) -> Any:
    """The function or class that "module:name" means. This runs the user's code."""
    package = _Package(source_files(folder.absolute(), reference))
    if package.name not in sys.modules:
        sys.meta_path.insert(0, package)
    module_name, _, name = reference.partition(":")
    try:
        module = importlib.import_module(f"{package.name}.{module_name}")
    except (Exception, SystemExit) as error:
        raise VeilfedError(f"Loading {reference!r} failed: {describe_failure(error)}.") from error
    if not callable(getattr(module, name, None)):
        raise VeilfedError(
            f"{module.__file__} has no function or class {name!r}, which the plan names."
        )
    return getattr(module, name)


def describe_failure(error: BaseException) -> str:
    """One line on an error in the user's code, with the last line of theirs that ran."""
    message = str(error).strip().partition("\n")[0][:300].rstrip(".")
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(_PREFIX):
            place = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return f"{type(error).__name__}: {message}{place}"


def _file_of(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    candidates = (stem / "__init__.py", stem.with_name(stem.name + ".py"))
    return next((path for path in candidates if path.is_file()), None)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise VeilfedError(f"{path} is over the limit of {MAX_SOURCE_BYTES:,} bytes for code.")
        return path.read_bytes()
    except OSError as error:
        raise VeilfedError(f"Cannot read {path}: {error.strerror}.") from None


def _imported_names(module: str, path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(_read(path), path.name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise VeilfedError(f"{path} is not valid Python: {error}.") from None
    parents = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(parents) + 1:
            start = parents[: len(parents) + 1 - node.level] if node.level else []
            start += [node.module] if node.module else []
            yield from (".".join([*start, alias.name]) for alias in node.names)


class _Package(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves one set of sources. Its name follows from them, so an edited file loads afresh."""

    def __init__(self, files: dict[str, Path]) -> None:
        sources = {name: (path, _read(path)) for name, path in files.items()}
        self.name = _PREFIX + hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
        self._sources = {f"{self.name}.{name}": source for name, source in sources.items()}
        self._top_names = {name.partition(".")[0] for name in files}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not any(f"{name}.".startswith(f"{fullname}.") for name in self._sources):
            return None
        file = self._sources[fullname][0] if fullname in self._sources else None
        return ModuleSpec(fullname, self, is_package=file is None or file.name == "__init__.py")

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._sources:
            path, source = self._sources[module.__name__]
            module.__file__ = str(path)
            vars(module)["__builtins__"] = {**vars(builtins), "__import__": self._import}
            exec(compile(source, path, "exec"), vars(module))

    def _import(
        self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._top_names:
            return builtins.__import__(name, scope, None, fromlist, level)
        module = builtins.__import__(f"{self.name}.{name}", scope, None, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]
