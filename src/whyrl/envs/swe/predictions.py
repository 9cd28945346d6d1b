"""An evaluation's patches, in the layout that SWE-bench's own harness reads."""

from pathlib import Path

from whyrl.errors import InputError
from whyrl.files.targets import note_output
from whyrl.runs.folder import read_lines, write_lines


def write_predictions(scores: Path, out: Path) -> int:
    """The harness takes one patch a task. It gets the first sample's, never the best: that would use the tests."""
    predictions = [
        {
            "instance_id": line["id"],
            "model_name_or_path": line["model"],
            "model_patch": line.get("extra", {}).get("patch", ""),
        }
        for line in read_lines(scores)
        if line["sample"] == 0
    ]
    try:
        write_lines(out, predictions)
        note_output(out, "predictions")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. The patches are also in {scores}.") from None
    return len(predictions)
