"""Read a user's search corpus one passage at a time, from a table, a text file, or a folder of them."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from whyrl.envs.search import facts
from whyrl.envs.search.passages import Passage, as_passage
from whyrl.errors import InputError
from whyrl.files.arrow import is_saved_dataset, shards
from whyrl.files.jsonl import decode_lines
from whyrl.files.tables import SUFFIXES, Row, find_column, read_rows
from whyrl.files.text import printable, read_text, stream_lines

BUILT_IN = "builtin:facts"
TEXT_SUFFIXES = (".txt", ".md", ".rst")
COLUMNS = {
    "id": ("id", "docid", "pid", "passage_id"),  # BEIR's `_id` folds to `id`
    "title": ("title",),
    "text": ("text", "passage", "content", "body", "document"),
    "contents": ("contents",),
}
STREAMED_FROM = 2**26  # bytes. A smaller file is read whole, by a more tolerant parser
MAX_LINE_BYTES = 2**24
MAX_PASSAGES = 50_000_000
PASSAGE_WORDS, PASSAGE_CHARS = 100, 1000  # for text files. 100 words is how DPR cut Wikipedia


def read_corpus(source: str) -> Iterator[Passage]:
    if source == BUILT_IN:
        yield from facts.passages()
        return
    count = 0
    _warn_of_other_files(Path(source))
    for path, name in _list_files(source):
        for passage in _split_text_file(path, name) if _suffix(path) in TEXT_SUFFIXES else _read_table(path):
            if count == MAX_PASSAGES:
                raise InputError(f"{source}: more than the limit of {MAX_PASSAGES:,} passages. Use a part.")
            yield passage if passage.id else passage._replace(id=str(count))
            count += 1
    if not count:
        raise InputError(f"{source}: there are no passages. Give rows with `text` or `contents`, or text files.")


def content_hash(source: str) -> str:
    if source == BUILT_IN:
        return hashlib.sha256(json.dumps(facts.passages()).encode()).hexdigest()
    digest = hashlib.sha256()
    for path, name in _list_files(source):
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Check `search.corpus`.") from None
        if _suffix(path) in TEXT_SUFFIXES:  # its name is its passages' title
            digest.update(os.fsencode(name))
    return digest.hexdigest()


def _warn_of_other_files(root: Path) -> None:
    if not os.path.isdir(root) or is_saved_dataset(root):  # noqa: PTH112
        return
    if others := _visible_files(root, supported=False):
        message = "Warning: %s: files that are neither tables nor text are left out of the corpus: %d, such as %s."
        logging.getLogger("whyrl").warning(message, printable(str(root)), len(others), printable(others[0]))


def _list_files(source: str) -> list[tuple[Path, str]]:
    """Return each file of the corpus, with its name relative to the corpus."""
    root = Path(source)
    if os.path.isfile(source):  # noqa: PTH113 (Path's raises on a name that is too long)
        return [(root, root.name)]
    if not os.path.isdir(source):  # noqa: PTH112
        raise InputError(f"{source}: no such file or folder. Set `search.corpus` to one, or to {BUILT_IN}.")
    if is_saved_dataset(root):
        return [(path, path.name) for path in shards(root, "train")]
    if files := [(root / name, name) for name in _visible_files(root, supported=True)]:
        return files
    raise InputError(
        f"{source}: the folder has no file that ends in {', '.join(SUFFIXES + TEXT_SUFFIXES)}. Add the passages."
    )


def _visible_files(root: Path, *, supported: bool) -> list[str]:
    paths = (path for path in root.rglob("*") if (_suffix(path) in SUFFIXES + TEXT_SUFFIXES) == supported)
    names = (path.relative_to(root).as_posix() for path in paths)
    return sorted(name for name in names if "/." not in f"/{name}" and (root / name).is_file())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _split_text_file(path: Path, name: str) -> Iterator[Passage]:
    text, name = read_text(path), printable(name)
    title = Path(name.removesuffix(".gz")).stem.replace("_", " ")
    for number, words in enumerate(_chunk_words(text), 1):
        yield Passage(f"{name}#{number}", title, " ".join(words))


def _chunk_words(text: str) -> Iterator[list[str]]:
    """Yield the words of each passage. A full one is cut after its last sentence, if that ends in its second half."""
    words: list[str] = []
    size = 0
    for word in re.finditer(rf"\S{{1,{PASSAGE_CHARS // 2}}}", text):  # some scripts have no spaces
        words.append(word[0])
        size += len(word[0])
        if len(words) >= PASSAGE_WORDS or size >= PASSAGE_CHARS:
            ends = [n + 1 for n in range(len(words) // 2, len(words)) if words[n][-1] in ".!?。"]
            cut = max(ends, default=len(words))
            yield words[:cut]
            words = words[cut:]
            size = sum(map(len, words))
    if words:
        yield words


def _read_table(path: Path) -> Iterator[Passage]:
    """Yield one passage per row. Rows whose text is empty are left out, with a warning."""
    empty, first_empty = 0, ""
    for row in _read_table_rows(path):
        columns = _find_columns(tuple(row.values))
        if not columns.keys() & {"text", "contents"}:
            names = ", ".join(f"`{printable(name[:40])}`" for name in list(row.values)[:20]) or "its columns"
            raise InputError(
                f"{path}, {row.place}: no `text` or `contents` among {names}. Rename the passage's column."
            )
        try:
            passage = as_passage({key: row.values[name] for key, name in columns.items()})
        except InputError as error:
            raise InputError(f"{path}, {row.place}: the passage's id, title or text {error}.") from None
        if passage.text:
            yield passage
        else:
            empty, first_empty = empty + 1, first_empty or row.place
    if empty:
        message = "Warning: %s: rows without text are left out of the corpus: %d in all, the first at %s."
        logging.getLogger("whyrl").warning(message, printable(str(path)), empty, first_empty)


@lru_cache(maxsize=64)
def _find_columns(names: tuple[str, ...]) -> dict[str, str]:
    return {key: name for key, spellings in COLUMNS.items() if (name := find_column(names, spellings))}


def _read_table_rows(path: Path) -> Iterator[Row]:
    is_large = path.stat().st_size >= STREAMED_FROM
    if is_large and _suffix(path) in (".jsonl", ".ndjson"):
        return _stream_jsonl(path)
    return _stream_parquet(path) if is_large and _suffix(path) == ".parquet" else iter(read_rows(path))


def _stream_jsonl(path: Path) -> Iterator[Row]:
    for number, _, record in decode_lines(stream_lines(path, MAX_LINE_BYTES), partial(json.loads, strict=False)):
        if record is None:
            raise InputError(
                f"{path}, line {number}: not a JSON object. A file this large must have one on each line, in UTF-8."
            )
        yield Row(f"line {number}", record)


def _stream_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            wanted = list(_find_columns(tuple(file.schema_arrow.names)).values())  # not embeddings, say
            records = (each for batch in file.iter_batches(4096, columns=wanted or None) for each in batch.to_pylist())
            yield from (Row(f"row {number}", record) for number, record in enumerate(records, 1))
    except (pyarrow.ArrowException, OSError):
        raise InputError(f"{path}: the Parquet data is damaged or cut short. Copy the file again.") from None
