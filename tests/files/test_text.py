import os

import pytest

from whyrl.errors import InputError
from whyrl.files.atomic import write_atomically
from whyrl.files.text import decode, printable, read_text


def test_a_damaged_byte_costs_a_log_one_character():
    assert decode("naïve █".encode()[:-1]) == "naïve \ufffd"
    assert decode("é ".encode() + b"\xff" + " ü".encode()) == "é \ufffd ü"


@pytest.mark.parametrize(("word", "encoding"), [("Größe", "cp1252"), ("размер", "cp1251"), ("大小", "gbk")])
def test_a_code_page_is_refused_and_never_guessed(tmp_path, word, encoding):
    (tmp_path / "f").write_bytes(f"prompt\r\n{word}\r\n".encode(encoding))
    with pytest.raises(InputError, match=r"f, line 2: not UTF-8 text. Save"):
        read_text(tmp_path / "f")


def test_escape_codes_are_spelt_out():
    assert printable("\x1b[2Jhi\n") == "\\x1b[2Jhi\n"


def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "f", "old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "f", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
