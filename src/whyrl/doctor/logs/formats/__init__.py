"""`parse` detects a log's format from its content, and turns its bytes into rows under the log's own keys.

To add a format, write a test for its content and a parser that returns `RawLog`s, and list the pair below.
"""

from whyrl.doctor.logs.formats.console import parse_console
from whyrl.doctor.logs.formats.json_logs import is_json, is_jsonl, parse_json, parse_jsonl
from whyrl.doctor.logs.formats.table import is_csv, is_parquet, parse_csv_log, parse_parquet_log
from whyrl.doctor.logs.formats.tensorboard import is_tensorboard, parse_tensorboard
from whyrl.doctor.logs.formats.wandb import is_wandb, parse_wandb
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.source import Source, to_utf8_source
from whyrl.errors import InputError
from whyrl.files.text import is_binary, reject_unsupported_format

BINARY_FORMATS = ((is_tensorboard, parse_tensorboard), (is_wandb, parse_wandb), (is_parquet, parse_parquet_log))
TEXT_FORMATS = ((is_jsonl, parse_jsonl), (is_json, parse_json), (is_csv, parse_csv_log))


def parse(source: Source) -> list[RawLog]:
    """Parse the source in the first format that fits. Text that fits none is console output."""
    try:
        return next((parser for fits, parser in BINARY_FORMATS if fits(source)), _parse_text)(source)
    except RecursionError:  # JSON that was just shallow enough to decode, but is too deep to print
        raise InputError(f"{source.path}: a value is nested hundreds deep. Remove it.") from None


def _parse_text(source: Source) -> list[RawLog]:
    reject_unsupported_format(source.data, str(source.path))
    source = to_utf8_source(source)
    if is_binary(source.head()[:1024].replace("\0", ""), tolerance=4):  # a crash can leave zeros in a text log
        raise InputError(f"{source.path}: this is a binary file, and not from TensorBoard or W&B. Give the run's log.")
    for fits, parser in TEXT_FORMATS:
        logs = parser(source) if fits(source) else []
        if any(log.size or log.crash or log.samples.seen for log in logs):
            return logs
    return parse_console(source)
