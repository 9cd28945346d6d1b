"""How a run ended, and which step's weights its `model/` folder holds."""

from dataclasses import asdict, dataclass

from whyrl.runs.folder import RunFolder, read_document, validate, write_document


@dataclass(frozen=True)
class RunResult:
    step: int  # the last step that was trained
    model_step: int  # the step whose weights are in `model/`, and whose scores are in `evals/after`
    reason: str = ""  # why `model_step` is not `step`, as a sentence
    candidates: int = 1  # the steps among which the target set's scores chose `model_step`


def write_result(folder: RunFolder, result: RunResult) -> None:
    write_document(folder.result, asdict(result))


def read_result(folder: RunFolder) -> RunResult | None:
    """Return the stored result. Without one, `model/` holds the last step, if it exists."""
    if not folder.result.exists():
        return None
    return validate(folder.result, read_document(folder.result), RunResult)
