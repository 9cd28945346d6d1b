"""Keep the manual in step with the product: its links resolve, its examples work, and its generated pages are current.

These tests read only code and links, so the prose and the printed sample output can change freely.
"""

import re
import runpy
import shutil
import tomllib

import pytest
import typer.main
from markdown_pages import ROOT, code_blocks, parse_page, whyrl_commands
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.doctor import catalogue
from whyrl.envs.columns import ANSWER_COLUMNS
from whyrl.recipe.load import DEFAULTS, builtin_recipes, load_recipe

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *sorted(ROOT.glob("examples/*/README.md"))]
TUTORIAL = "docs/tutorial-diagnose.md"
COMMANDS = typer.main.get_command(app).commands
RECIPE_TABLES = "|".join({key.partition(".")[0] for key in DEFAULTS if "." in key})
RECIPE_KEY = re.compile(rf"({RECIPE_TABLES})\.(?!(?:py|jsonl?|csv|toml|log|md)\b)[a-z_0-9]+(?=$| ?=)")
PAGES_WITH_OTHER_FRAMEWORKS_KEYS = ("catalogue.md", "trl-and-verl.md")
PAGES_THAT_ASSUME_AN_ENVIRONMENT = ("agents.md", "distillation-verifier-moe.md")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def assert_command_is_valid(name, *arguments):
    """Assert that a command parses, and that the recipe keys, examples and built-in recipes that it names exist."""
    parsed = COMMANDS[name].make_context(name, list(arguments)).params
    for override in parsed.get("overrides") or ():
        assert ".".join(override.partition("=")[0].split(".")[:2]) in DEFAULTS
    for argument in arguments:
        assert not argument.startswith("examples/") or (ROOT / argument).exists()
    if name in ("check", "train", "vet") and re.fullmatch(r"[a-z0-9-]+", parsed["recipe"]):
        assert parsed["recipe"] in builtin_recipes()


def local_links(page):
    """Yield the file and the anchor of each link or image that points into the repository."""
    for token in parse_page(page):
        target = token.attrs.get("href") or token.attrs.get("src")
        if target and not target.startswith("https://"):
            file, _, anchor = target.partition("#")
            yield (page.parent / file).resolve() if file else page, anchor


def heading_anchors(page):
    tokens = parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    """Work in a temporary folder that holds the tutorial's example where a clone has it."""
    shutil.copytree(ROOT / "examples/collapse", tmp_path / "examples/collapse")
    monkeypatch.chdir(tmp_path)


@each_page
def test_links_and_anchors_resolve(page):
    links = set(local_links(page))
    assert [file for file, _ in links if not file.exists()] == []
    anchors = {file: heading_anchors(file) for file in {file for file, anchor in links if anchor}}
    assert [f"{file.name}#{anchor}" for file, anchor in links if anchor and anchor not in anchors[file]] == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {file for file, _ in local_links(ROOT / "README.md")} == set()


def test_every_image_is_used():
    assert set(ROOT.glob("docs/images/**/*.png")) - {file for page in PAGES for file, _ in local_links(page)} == set()


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/*_page.py")), ids=lambda script: script.name)
def test_generated_pages_are_current(script):
    generator = runpy.run_path(str(script))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "Run `make docs`."


@each_page
def test_commands_parse(page):
    for script in code_blocks(page, "", "sh", "console"):
        for command in whyrl_commands(script):
            assert_command_is_valid(*command)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_parse(name):
    examples = list(whyrl_commands(CliRunner().invoke(app, [name, "--help"]).stdout))
    assert name in [example[0] for example in examples]
    for example in examples:
        assert_command_is_valid(*example)


@each_page
def test_recipe_keys_in_code_spans_exist(page):
    if page.name not in PAGES_WITH_OTHER_FRAMEWORKS_KEYS:
        spans = (RECIPE_KEY.match(token.content) for token in parse_page(page) if token.type == "code_inline")
        assert [key[0] for key in spans if key and key[0] not in (*DEFAULTS, *ANSWER_COLUMNS)] == []


@each_page
def test_toml_examples_load_as_recipes(page, tmp_path):
    """An example may be part of a recipe, so the keys that it takes for granted are filled in."""
    assumed = [("model", "name", "owner/model"), ("task", "train", "train.jsonl")]
    if page.name in PAGES_THAT_ASSUME_AN_ENVIRONMENT:
        assumed.append(("task", "env", "env.py:Env"))
    for example in code_blocks(page, "toml"):
        tables = tomllib.loads(example)
        if page.name == "architecture.md":  # Its example is an entry of the catalogue.
            [(id, fields)] = tables.items()
            assert {catalogue.entry(cause).kind for cause in catalogue.Entry(id, "symptom", "", **fields).causes} == {
                "cause"
            }
            continue
        missing = [f"{table}.{key}={value}" for table, key, value in assumed if key not in tables.get(table, {})]
        (tmp_path / "recipe.toml").write_text(example, encoding="utf-8")
        load_recipe(tmp_path / "recipe.toml", missing)


@each_page
def test_python_examples_compile(page):
    for example in code_blocks(page, "python"):
        compile(example, page.name, "exec")


def test_the_diagnosis_tutorials_commands_run(in_a_clone, tmp_path):
    # The tutorial's `sh` block trains with TRL, which tests/doctor/test_example.py covers.
    commands = [command for script in code_blocks(TUTORIAL, "", "console") for command in whyrl_commands(script)]
    for command in commands:
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        reports_a_broken_run = command[0] == "doctor" and command[-2:] != ["--until", "20"]
        assert result.stdout and result.exit_code == (1 if reports_a_broken_run else 0), command
    assert (tmp_path / "collapse.html").is_file() and (tmp_path / "why.md").is_file()


@pytest.mark.parametrize("page", [TUTORIAL, "docs/api.md"])
def test_python_examples_that_need_no_model_run(page, in_a_clone):
    examples = [example for example in code_blocks(page, "python") if "whyrl.train(" not in example]
    assert examples
    for example in examples:
        exec(example, {})
