"""Load a user's function or class from `file.py:name` or `package.module:name`, and fingerprint its source."""

import ast
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from whyrl.errors import InputError, did_you_mean
from whyrl.files.masking import mask

INSTALLED = ("site-packages", "dist-packages")


def load_function(spec: str, key: str) -> tuple[str, Callable[..., Any]]:
    name, function = load_object(spec, key)
    if inspect.isclass(function) or not callable(function):
        source = spec.rpartition(":")[0]
        raise InputError(f"{key}: `{name}` in {source} is not a function. Name a function or a callable instance.")
    return name, function


def load_object(spec: str, key: str) -> tuple[str, Any]:
    """Return the name in `spec` and the object that it names. `key` is the recipe key of `spec`, for messages."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"{key}: `{spec}` names no function. Write it as `file.py:name` or `package.module:name`.")
    is_file = is_file_source(source)
    if is_file and not Path(source).is_file():
        path = Path(source)
        hint = did_you_mean(path.name, (sibling.name for sibling in path.parent.glob("*.py")))
        raise InputError(f"{key}: there is no file {source}. Paths are relative to the recipe.{hint}")
    try:
        module = _import_file(Path(source).resolve()) if is_file else importlib.import_module(source)
        function = getattr(module, name, None)  # lazy packages import here
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {source} failed with {describe(error)}. Fix that and run again.") from error
    if function is None:
        known = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        hint = did_you_mean(name, known) or f" It has: {', '.join(known[:12]) or 'no functions'}."
        raise InputError(f"{key}: {source} has no `{name}`.{hint}")
    return name, function


def is_file_source(source: str) -> bool:
    """Return whether the part of a spec before the colon names a file rather than a module."""
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def fingerprint(spec: str) -> str:
    """Identify a user's code by its name and the content of its file, wherever the file is."""
    file, _, name = spec.rpartition(":")
    return f"{name}@{hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16]}" if file.endswith(".py") else spec


def describe(error: BaseException) -> str:
    """Summarise an error in a user's code on one line, with the line of their code that raised it."""
    if isinstance(error, SyntaxError) and error.filename and not error.filename.startswith("<"):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    summary = f"{type(error).__name__}: {' '.join(mask(str(error)).split())[:300]}"
    return summary + own_line(traceback.extract_tb(error.__traceback__))


def own_line(stack: Sequence[traceback.FrameSummary]) -> str:
    """Return the innermost line of the user's own code, in parentheses after a space, if the stack has one."""
    libraries = ("<", str(Path(__file__).parent.parent), str(Path(inspect.__file__).parent))
    frames = [frame for frame in stack if not frame.filename.startswith(libraries)]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def _import_file(path: Path) -> ModuleType:
    """Run the file once, however many of its functions are used, under a name that shadows no real module."""
    source = path.read_bytes()
    name = "whyrl_reward_" + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    # Last on the path: siblings import, even from inside a function, and a `tokenizers.py` there breaks nothing.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def imports_fingerprint(spec: str) -> str | None:
    """Hash the modules that `file.py:name` or `module:name` imports, directly or not. None means that there are none.

    Imports are read from the source, so those inside functions count before they have run. The standard library, whyrl
    and installed packages are left out, except for the module that `spec` itself names. Paths play no part.
    """
    source = spec.rpartition(":")[0]
    if not source:
        return None
    if is_file_source(source):
        named = [Path(source).resolve()]
    else:
        named = [] if source.startswith("whyrl.") else list(_module_files(source, sys.path))
    seen, pending = set(named), list(named)
    while pending:
        for file in _imported_files(pending.pop(), named[0].parent):
            if file not in seen and not any(part in INSTALLED for part in file.parts):
                seen.add(file)
                pending.append(file)
    files = seen - set(named) if is_file_source(source) else seen  # `fingerprint` covers a file that is named
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def _imported_files(file: Path, project: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that will fail when it is imported
        return
    search = [*sys.path, str(project), str(file.parent)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, level = [alias.name for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" if node.module else alias.name for alias in node.names]
            level = node.level
        else:
            continue
        for name in names:
            if 0 < level <= len(file.parents):
                yield from _module_files(name, [str(file.parents[level - 1])])
            elif name.partition(".")[0] not in (*sys.stdlib_module_names, "whyrl"):
                yield from _module_files(name, search)


def _module_files(name: str, search: list[str]) -> Iterator[Path]:
    """Yield the files that importing `name` would run, without running any."""
    parts = name.split(".")
    loaded = getattr(sys.modules.get(parts[0]), "__spec__", None)  # an editable install may not be on `sys.path`
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, search) or (None if depth else loaded)
        if spec is None:
            return
        if spec.origin and Path(spec.origin).is_file():
            yield Path(spec.origin).resolve()
        search = list(spec.submodule_search_locations or ())
