"""Drift is measured on text that is unrelated to the task, which is read and tokenized here."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from whyrl.errors import InputError
from whyrl.files.tables import SUFFIXES, find_column, read_rows
from whyrl.files.text import read_text

BUILTIN = Path(__file__).with_name("drift_corpus.txt")
SHORTEST, LONGEST = 16, 256  # These bound the tokens that are read from one text.
MOST_TEXTS = 256


def neutral_tokens(file: str, tokenizer: Any, budget: int, context: int | None) -> list[list[int]]:
    """Return the openings of the first texts, with at most `budget` tokens to predict. No chat template is applied."""
    path = Path(file) if file else BUILTIN
    texts = read_texts(path)[: budget // SHORTEST]
    length = min(budget // len(texts), LONGEST, (context or LONGEST) - 1)
    sequences = [tokenizer.encode(text[: 32 * LONGEST])[: length + 1] for text in texts]
    if not (sequences := [ids for ids in sequences if len(ids) > 1]):
        raise InputError(f"{path}: no text is longer than one token. Give sentences or paragraphs.")
    return sequences


def read_texts(path: Path) -> list[str]:
    """Read a table's `text` column, or else paragraphs, or the lines of a file that has no blank lines."""
    if set(SUFFIXES) & {suffix.lower() for suffix in path.suffixes[-2:]}:
        rows = read_rows(path)
        column = find_column(dict.fromkeys(name for row in rows for name in row.values), ["text"])
        if rows and not column:
            raise InputError(f"{path}: there is no `text` column. Rename one, or give plain text in a .txt file.")
        texts = [text for row in rows if isinstance(text := row.values.get(column or ""), str)]
    else:
        whole = read_text(path).strip()
        if whole.count("\0", 0, 4096) > 2:
            raise InputError(f"{path}: this is a binary file. Give plain text, or rows with a `text` column.")
        paragraphs = re.split(r"\n\s*\n", whole, maxsplit=MOST_TEXTS)
        texts = paragraphs if len(paragraphs) > 1 else whole.split("\n", MOST_TEXTS)
    if not (texts := list(islice(filter(None, map(str.strip, texts)), MOST_TEXTS))):
        raise InputError(f"{path}: it holds no text. Give paragraphs with blank lines between them.")
    return texts
