"""A fingerprint of the user's own modules that a reward function or an environment imports."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from whyrl.files.user_code import is_file_source

INSTALLED = ("site-packages", "dist-packages")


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
        named = [] if source.startswith("whyrl.") else list(module_files(source, sys.path))
    seen, pending = set(named), list(named)
    while pending:
        for file in imported_files(pending.pop(), named[0].parent):
            if file not in seen and not any(part in INSTALLED for part in file.parts):
                seen.add(file)
                pending.append(file)
    files = seen - set(named) if is_file_source(source) else seen  # `fingerprint` covers a file that is named
    digests = sorted(hashlib.sha256(file.read_bytes()).digest() for file in files)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16] if digests else None


def imported_files(file: Path, project: Path) -> Iterator[Path]:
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
                yield from module_files(name, [str(file.parents[level - 1])])
            elif name.partition(".")[0] not in (*sys.stdlib_module_names, "whyrl"):
                yield from module_files(name, search)


def module_files(name: str, search: list[str]) -> Iterator[Path]:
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
