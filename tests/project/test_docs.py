"""The manual cannot drift from the product: its commands parse, its keys exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from whyrl.cli import app
from whyrl.recipe.load import DEFAULTS, builtin_recipes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
COMMANDS = typer.main.get_command(app).commands
TABLES = "|".join({key.partition(".")[0] for key in DEFAULTS if "." in key})
KEY = re.compile(rf"({TABLES})\.(?!(?:py|jsonl?|csv|toml|log)\b)[a-z_0-9]+(?=$| ?=)")
OF_OTHERS_KEYS = ("catalogue.md", "logs.md", "trl-and-verl.md")  # these also name other frameworks' settings
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def tokens(page):
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8")):
        yield block
        yield from block.children or ()


def calls(script):
    """The arguments of each `whyrl` command in some lines of shell."""
    for line in script.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^\s*(?:\$ )?|[|&] )whyrl ([a-z].*?)(?: [|&>#].*)?$", line):
            yield shlex.split(found[1])


def assert_runnable(name, *arguments):
    given = COMMANDS[name].make_context(name, list(arguments)).params
    for override in given.get("overrides") or ():
        assert ".".join(override.partition("=")[0].split(".")[:2]) in DEFAULTS
    for argument in arguments:
        assert not argument.startswith("examples/") or (ROOT / argument).exists()
    if name in ("check", "train", "vet") and re.fullmatch(r"[a-z0-9-]+", given["recipe"]):
        assert given["recipe"] in builtin_recipes()


@each_page
def test_a_page_agrees_with_the_product(page):
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            for call in calls(token.content):
                assert_runnable(*call)
        elif token.type == "code_inline" and page.name not in OF_OTHERS_KEYS and (key := KEY.match(token.content)):
            assert key[0] in DEFAULTS


def anchors(page):
    found = list(tokens(page))
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_a_pages_links_lead_somewhere(page):
    targets = {token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)} - {None}
    wanted = {}
    for target in targets:
        if not target.startswith("https://"):
            file, _, anchor = target.partition("#")
            wanted.setdefault(page.parent / file if file else page, set()).update([anchor] if anchor else [])
    for path, names in wanted.items():
        assert path.exists()
        assert not names or names <= anchors(path)


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_examples_that_parse(name):
    examples = list(calls(CliRunner().invoke(app, [name, "--help"]).stdout))
    assert name in [example[0] for example in examples]
    for example in examples:
        assert_runnable(*example)


def test_the_readmes_diagnosis_is_what_the_doctor_prints(monkeypatch):
    monkeypatch.chdir(ROOT)
    command, *shown = next(token for token in tokens(PAGES[0]) if token.type == "fence").content.splitlines()
    printed = CliRunner().invoke(app, next(calls(command)), env={"COLUMNS": "100", "LINES": "24"}).stdout
    assert len(shown) > 10
    assert [line.rstrip() for line in printed.splitlines()[: len(shown)]] == shown
