"""Tell a file's format from its content."""

from whyrl.doctor.logs.formats import console, json_document, jsonl, table, tensorboard, wandb
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.source import Source, as_text
from whyrl.errors import InputError
from whyrl.files.text import refuse_unreadable

BINARY_FORMATS = (
    (tensorboard.is_events, tensorboard.read),
    (wandb.is_wandb, wandb.read),
    (table.is_parquet, table.read_parquet),
)
TEXT_FORMATS = (
    (jsonl.is_jsonl, jsonl.read),
    (json_document.is_json, json_document.read),
    (table.is_csv, table.read_csv),
)


def parse(source: Source) -> list[RawLog]:
    try:
        return _parse(source)
    except RecursionError:  # JSON that could just be decoded, but not be shown
        raise InputError(f"{source.path}: a value is nested hundreds deep. Remove it.") from None


def _parse(source: Source) -> list[RawLog]:
    for fits, read in BINARY_FORMATS:
        if fits(source):
            return read(source)
    refuse_unreadable(source.data, str(source.path))
    source = as_text(source)
    head = source.head()[:1024]
    if sum(character in "\x01\x02\x03\x04\x05\x06" for character in head) > 4:
        raise InputError(f"{source.path}: this is a binary file, and not from TensorBoard or W&B. Give the run's log.")
    for fits, read in TEXT_FORMATS:
        logs = read(source) if fits(source) else []
        if any(log.size or log.crash or log.samples.seen for log in logs):
            return logs
    return console.read(source)
