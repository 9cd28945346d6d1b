import gzip
import io
import os

import pytest

from whyrl.errors import InputError
from whyrl.files import text
from whyrl.files.atomic import write_atomically
from whyrl.files.text import decode, decode_strictly, printable, read_bytes, read_stream, read_text

WESTERN = [
    *("é", "à", "naïve", "Größe", "„groß“", "£5 + £3?", "5 × 6 ÷ 2", "€€€€", "90°", "µm² ± ½", "§ 3", "«Été»"),
    *("¿Cuánto es?", "São João", "Ærø på Å", "œuvre", "It’s “fine” – ok…", "plain"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_western_text_is_read_whole_however_short(encoding):
    for words in WESTERN:
        table = f"q,a\n{words},1\n"
        assert decode_strictly(table.encode(encoding), "f") == decode(table.encode(encoding)) == table


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late(encoding):
    table = "one,two\n" * 50_000 + "café,€\n"
    assert decode_strictly(table.encode(encoding), "f") == table


def test_text_that_names_an_encoding_is_still_utf8():
    for page in ('<meta charset="windows-1252"> é\n', "# coding: cp1252\né\n"):
        assert decode_strictly(page.encode(), "f") == page


def test_a_log_that_is_cut_inside_a_character_loses_only_that():
    assert decode("naïve █".encode()[:-1]) == "naïve \ufffd"


@pytest.mark.parametrize(
    "line", ["размер".encode("cp1251"), "大小".encode("gbk"), "é ".encode() + "é ".encode("cp1252"), b"\x81"]
)
def test_other_code_pages_and_mixtures_are_refused_and_never_garbled(tmp_path, line):
    (tmp_path / "f").write_bytes(b"prompt\r\n" + line + b"\r\n")
    with pytest.raises(InputError, match=r"f, line 2: not UTF-8"):
        read_text(tmp_path / "f")


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("Ayşe'nin 3 elması var. Kaç ağaç kaldı?", "cp1254"),
        ("Kolik má Jiří jablek, když dvě snědl?", "cp1250"),
        ("Kiek obuolių liko krepšelyje, jei du suvalgė?", "cp1257"),
    ],
)
def test_other_latin_code_pages_are_refused_even_among_english_rows(line, encoding):
    table = "What is the sum of two and three?\n" * 30 + line
    with pytest.raises(InputError, match=r"f, line 31: not UTF-8"):
        decode_strictly(table.encode(encoding), "f")


def test_an_endless_line_is_refused_before_the_rest_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2**21)
    (tmp_path / "f").write_bytes(gzip.compress(b"a\n" + b"x" * 2**23) + b"damage that is never reached")
    with pytest.raises(InputError, match="f, line 2: longer than the limit of 2 MiB"):
        read_bytes(tmp_path / "f")
    lines = (b"x" * 2**20 + b"\r") * 8
    assert read_stream(io.BytesIO(gzip.compress(lines)[:-8]), "f", allow_truncated=True) == lines


def test_printable_escapes_control_characters():
    assert printable("\x1b[2Jhi\n") == "\\x1b[2Jhi\n"


def test_a_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "f", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "f", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
