"""These tests run the built wheel outside the checkout and without the extras."""

import json
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from whyrl.errors import how_to_install

ROOT = Path(__file__).parents[2]
EXTRAS = ["torch", "transformers", "peft", "datasets", "tensorboard", "wandb", "trl", "bm25s", "faiss"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def whyrl(site, *arguments, without=EXTRAS):
    """Run the unpacked wheel's command line, with the modules in `without` made unimportable."""
    script = f"""
import sys
sys.modules.update(dict.fromkeys({without}))
import whyrl.cli
assert whyrl.cli.__file__.startswith({str(site)!r})
whyrl.cli.main()
"""
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], cwd=site, capture_output=True, text=True
    )


def test_the_wheel_holds_every_file_of_the_package(site):
    def files(folder):
        paths = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        return {path.relative_to(folder) for path in paths if not path.name.startswith(".")}

    assert files(site / "whyrl") == files(ROOT / "src/whyrl")


def test_the_wheel_has_its_licence_and_requires_pytorch_only_in_extras(site):
    (info,) = site.glob("*.dist-info")
    requirements = message_from_bytes((info / "METADATA").read_bytes()).get_all("Requires-Dist")
    assert "Apache License" in (info / "licenses/LICENSE").read_text()
    assert [each for each in requirements if each.startswith(("whyrl", *EXTRAS)) and "extra ==" not in each] == []


def test_help_imports_nothing_slow(site):
    slow = ["numpy", "scipy", "pydantic", "rich", "pyarrow", "plotly", "jinja2", "httpx", "sympy", *EXTRAS]
    process = whyrl(site, "--help", without=slow)
    assert process.returncode == 0, process.stderr
    assert "doctor" in process.stdout


def test_the_doctor_needs_no_extra(site, tmp_path):
    process = whyrl(site, "doctor", ROOT / "examples/collapse", "--json", "--html", tmp_path / "report.html")
    assert process.returncode == 1, process.stderr
    assert json.loads(process.stdout)["runs"][0]["verdict"] == "broken"
    assert (tmp_path / "report.html").exists()


def test_training_without_its_extra_names_the_install_command(site, tmp_path):
    process = whyrl(site, "train", "quickstart", "--out", tmp_path / "run")
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert 'pip install ".[train]"' in process.stderr
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_is_refused_before_pytorch_is_imported(site, tmp_path):
    (tmp_path / "notes.txt").touch()
    process = whyrl(site, "train", "quickstart", "--out", tmp_path, without=["torch._C"])
    assert process.returncode == 2, process.stderr
    assert "is not a whyrl run" in process.stderr


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file:///src/whyrl", "dir_info": {}}, ".[train]"),
        ({"url": "file:///dist/whyrl.whl", "archive_info": {}}, "whyrl[train] @ file:///dist/whyrl.whl"),
        (
            {"url": "https://example.org/whyrl", "vcs_info": {"vcs": "git", "commit_id": "1a2b"}},
            "whyrl[train] @ git+https://example.org/whyrl@1a2b",
        ),
    ],
)
def test_the_install_command_names_the_source_that_whyrl_was_installed_from(tmp_path, monkeypatch, origin, requirement):
    (tmp_path / "whyrl-0.1.0.dist-info").mkdir()
    (tmp_path / "whyrl-0.1.0.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    assert how_to_install("train").endswith(f'pip install "{requirement}"')
