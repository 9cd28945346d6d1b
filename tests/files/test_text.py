import os

import pytest

from whyrl.files.atomic import write_atomically
from whyrl.files.text import decode, printable


def test_a_damaged_byte_costs_one_character():
    assert decode("naïve █".encode()[:-1]) == "naïve "
    assert decode("50% █".encode()[:-1]) == "50% "
    assert decode("é ".encode() + b"\xff" + " ü".encode()) == "é \ufffd ü"


def test_windows_text():
    assert decode("Größe – 5 €\n".encode("cp1252")) == "Größe – 5 €\n"


def test_a_run_of_zero_bytes_is_not_utf16():
    assert decode(b"\0" * 99 + b"step 1").endswith("step 1")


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
