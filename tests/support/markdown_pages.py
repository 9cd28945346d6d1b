"""Read the code blocks of a Markdown page, so that tests can run the manual's examples."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def parse_page(page):
    """Return the block and inline tokens of a page, in order."""
    blocks = MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_blocks(page, *languages):
    """Return the page's code blocks in the given languages. An indented block has the language ""."""
    blocks = (token for token in parse_page(page) if token.type in ("fence", "code_block"))
    return [block.content for block in blocks if block.info in languages]


def whyrl_commands(script):
    """Yield the arguments of each `whyrl` command in some lines of shell."""
    for line in script.replace("\\\n", " ").splitlines():
        if found := re.search(r"(?:^\s*(?:\$ )?|[|&] )whyrl ([a-z].*?)(?: [|&>#].*)?$", line):
            yield shlex.split(found[1])
