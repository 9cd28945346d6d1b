"""Most benchmarks, scripts and examples are too slow for a test to run, so their imports are checked here."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = sorted(
    file for pattern in ("benchmarks/*.py", "scripts/*.py", "examples/*/*.py") for file in ROOT.glob(pattern)
)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.relative_to(ROOT).as_posix())
def test_every_name_imported_from_whyrl_exists(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "whyrl":
            exec(compile(ast.Module([node], []), file, "exec"), {})
