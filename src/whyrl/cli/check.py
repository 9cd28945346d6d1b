"""`whyrl check`: can this recipe learn, and will it fit?"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whyrl.cli.output import JsonFlag, console, print_json, tell
from whyrl.cli.train import RecipeArgument, SetOption, TrustFlag
from whyrl.errors import InputError, require

if TYPE_CHECKING:
    from whyrl.stats.intervals import Estimate
    from whyrl.trainer.preflight.full_check import PreflightReport
    from whyrl.trainer.preflight.initial_rollouts import InitialRolloutStats
    from whyrl.trainer.preflight.teacher import TeacherSurvey

BADGES = {
    "go": ("GO", "bold green"),
    "too-few-to-tell": ("TOO FEW TO TELL", "bold yellow"),
    "fix-first": ("FIX-FIRST", "bold red"),
}


def check(
    recipe: RecipeArgument,
    overrides: SetOption = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Prompts to sample; 0 is all. Default: 32, and 32 more if in doubt."),
    ] = None,
    teachable: Annotated[
        Path | None, typer.Option("--write-teachable", metavar="FILE", help="Write the prompts that can teach.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where the run will go, to check that disk.")] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only estimate memory, on this card: h100, rtx-4090, 48GB, ...")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=4096, help="With --gpu. Default: as many as the recipe needs."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**7, help="With --gpu: the longest prompt. Default: 512.")
    ] = None,
    trust_code: TrustFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Find out whether a recipe can learn and will fit, before the run. Exits 1 if something must be fixed first.

    \b
    Examples:
      whyrl check quickstart
      whyrl check my.toml --set rollout.max_tokens=256
      whyrl check my.toml --limit 0 --write-teachable teachable.jsonl
      whyrl check my.toml --gpu h100 --gpus 8
    """
    from whyrl.runs.stored_recipe import open_recipe
    from whyrl.trainer.preflight.memory.gpus import Machine, find_gpu

    if gpu is None and (gpus or prompt_tokens):
        raise InputError(
            "--gpus and --prompt-tokens are for an estimate of memory. Name the card too, as in --gpu h100."
        )
    if gpu is not None and (limit is not None or teachable or out):
        raise InputError("--gpu only estimates memory, so --limit, --write-teachable and --out would have no effect.")
    card = None if gpu is None else find_gpu(gpu)
    checked = open_recipe(recipe, overrides or (), trust_code=trust_code)
    require("train", "torch", "transformers", "peft")
    from whyrl.trainer.preflight import full_check
    from whyrl.trainer.preflight.memory.constraints import cards_needed

    with redirect_stdout(sys.stderr):  # a reward function may print
        if card:
            result = full_check.check_fit(checked, Machine(card, gpus or cards_needed(checked)), prompt_tokens)
        else:
            result = full_check.check(checked, out, sys.maxsize if limit == 0 else limit, teachable, tell)
    if as_json:
        print_json(result)
    else:
        _show(result, recipe, teachable)
    if result.verdict == "fix-first":
        raise typer.Exit(1)


def _show(result: "PreflightReport", recipe: str, teachable: Path | None) -> None:
    from rich.console import RenderableType
    from rich.text import Text

    from whyrl.doctor.report.findings import render_findings
    from whyrl.doctor.report.rich_text import Trimmed, hanging, line
    from whyrl.doctor.report.terminal import MAX_WIDTH
    from whyrl.trainer.preflight.memory.terminal import render_estimate

    rows = _measured(result.sampled) if result.sampled else []
    rows += _taught(result.teacher) if result.teacher else []
    rows += [("Verifier", result.verifier.describe())] if result.verifier else []
    seams = ", ".join(f"{name.replace('_', ' ')} {'ok' if held else 'FAILED'}" for name, held in result.seams.items())
    rows.append(("Seams", seams) if seams else ("Skipped", "the samples, the reward and the seams"))
    if result.teachable is not None:
        wrote = f"Wrote {result.teachable:,} prompts to {teachable}. Train on them with --set task.train={teachable}"
        rows.append(("Teachable", wrote if result.teachable else "No prompt can teach, so nothing was written."))
    elif result.sampled and 0 < result.sampled.teaching.mean < 0.5:
        rows.append(("More", "--limit 0 --write-teachable FILE.jsonl keeps only the prompts that can teach."))
    rows += [("Undecided", result.doubt)] if result.doubt and result.verdict != "fix-first" else []
    badge = Text(*BADGES[result.verdict])
    parts: list[RenderableType] = [
        Text(" ").join([badge, line(recipe, "bold")]),
        Trimmed(hanging((Text(k, "dim"), line(v)) for k, v in rows)),
    ]
    parts += [Text(), render_estimate(result.memory)] if result.memory else []
    out = console()
    for part in [*parts, *([Text(), render_findings(result.findings)] if result.findings else [])]:
        out.print(part, width=min(out.width, MAX_WIDTH))


def _measured(survey: "InitialRolloutStats") -> list[tuple[str, str]]:
    from whyrl.formatting import counted

    rate, teaching = survey.score, survey.teaching
    no_answer = "" if survey.no_answer is None else f", {survey.no_answer:.0%} finished with no answer"
    return [
        ("Sampled", f"{survey.episodes:,} completions in {counted(survey.groups, 'group')}; intervals are 95%"),
        ("Score", f"{rate.mean:.3f} ({rate.low:.3f} to {rate.high:.3f})" if rate.n else "nothing was scored"),
        (
            "Groups",
            f"{teaching.mean:.0%} disagree ({teaching.low:.0%} to {teaching.high:.0%}), "
            f"{survey.all_wrong:.0%} all wrong, {survey.all_right:.0%} all right",
        ),
        (
            "Completions",
            f"{survey.response_length:.0f} tokens on average, {survey.truncated:.0%} cut off{no_answer}, "
            f"{survey.unscored:.0%} unscored",
        ),
    ]


def _taught(survey: "TeacherSurvey") -> list[tuple[str, str]]:
    def nats(estimate: "Estimate") -> str:
        return f"{estimate.mean:.3f} nats a token ({estimate.low:.3f} to {estimate.high:.3f})"

    rows = [("KL to teacher", nats(survey.kl))]
    if contest := survey.contest:
        wins = contest.teacher_only
        share = f"{wins.mean:.0%} ({wins.low:.0%} to {wins.high:.0%})"
        scores = f"it scores {contest.teacher:.3f}, and the student {contest.student:.3f}"
        rows.append(("Teacher", f"alone solves {share} of {wins.n} tasks; {scores}"))
    return rows + ([("Stand-in", f"{nats(survey.stand_in_kl)} from the full teacher")] if survey.stand_in_kl else [])
