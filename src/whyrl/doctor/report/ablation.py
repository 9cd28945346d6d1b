"""An ablation's plan, progress and result are put in words here, for the terminal and for the page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rich.console import Group, RenderableType
from rich.text import Text

from whyrl.doctor import catalogue
from whyrl.doctor.diagnose import diagnose_run
from whyrl.doctor.experiment.arms import Arm, Arms
from whyrl.doctor.experiment.plan import Plan, first_wave
from whyrl.doctor.experiment.result import AblationResult, ArmSummary, format_changes
from whyrl.doctor.experiment.reward_checks import Check
from whyrl.doctor.report import summary
from whyrl.doctor.report.rich_text import hanging, labelled, line, table, with_code
from whyrl.formatting import counted, duration, interval, number
from whyrl.runs import Run, Signal
from whyrl.runs.run import Activity

HEADINGS = ["arm", "change", "step", "held-out", "against control", "gain since fork", "result"]
SET_HEADINGS = ["regression set", "arm", "score", "against control", "gain"]
OUTCOMES = {
    "control": "",
    "works": "works",
    "held": "held, no gain",
    "learns": "learns from step 0",
    "no-gain": "no gain shown",
    "collapsed": "collapsed",
    "dropped": "stopped undecided",
    "failed": "failed",
}
TONES = {"proved": "healthy", "unresolved": "at-risk", "did-not-reproduce": "inconclusive"}
STYLES = {"proved": "bold green", "unresolved": "bold yellow", "did-not-reproduce": "bold blue"}
FAILURES = {
    "collapse": "The run collapsed.",
    "stall": "The run did not learn.",
    "slow": "The run learned, but has a fault.",
    "none": "",
}


def describe_plan(plan: Plan, seconds_per_step: float | None = None) -> Iterator[str]:
    failure = plan.failure
    yield f"{FAILURES[failure.kind]} {failure.evidence}".strip()
    if failure.kind == "none" and not plan.candidates:
        return
    looks, seeds = ", ".join(map(str, plan.looks)), f" with {plan.seeds} seeds each" * (plan.seeds > 1)
    yield (
        f"Arms start from step {failure.fork_step}{seeds}, are evaluated at step{'s' * (len(plan.looks) > 1)} {looks}, "
        f"and can win from step {plan.horizon}."
    )
    time = f", or about {duration(plan.budget * seconds_per_step)} at the run's pace" if seconds_per_step else ""
    yield f"The cost is at most {counted(plan.budget, 'step')}{time}, plus the evaluations."
    yield "  control: no change"
    wave = first_wave(plan.candidates)
    for each in sorted(plan.candidates, key=lambda each: each not in wave):
        cause = f"{each.cause}: " if each.cause else ""
        yield f"  {'try' if each in wave else 'if needed'}: {format_changes(each.changes)} ({cause}{each.why})"


def describe_look(arm: Arm, arms: Arms) -> str:
    what = f"[{arms.steps_spent}/{arms.budget} steps] {arm.name} {format_changes(arm.candidate.changes)}".strip()
    if arm.error:
        return f"{what}: failed. {arm.error}"
    return (
        f"{what}: held-out {number(arm.scores[arm.fork_step].mean)} at step {arm.fork_step}, "
        f"{number(arm.score.mean)} at step {arm.step}"
    )


def describe_check(check: Check) -> str:
    return f"{check.evidence} This is a fault: {check.cause}." if check.cause else check.evidence


def describe_fix(check: Check) -> str:
    return catalogue.entry(check.cause).fix if check.cause else ""


def headline(result: AblationResult) -> str:
    if not result.cause:
        return ""
    cause = f"{summary.find_title(result.cause)} (`{result.cause}`)"
    return f"{cause}." if result.verdict == "proved" else f"A check found a fault, but no fix was proved: {cause}."


def estimate(value: float | None, bounds: tuple[float, float] | None) -> str:
    return f"{value:+.3f} ({interval(*bounds, '+.2f')})" if bounds and bounds != (0, 0) else ""


def set_rows(result: AblationResult) -> list[list[str]]:
    """Return a row for each regression set and arm."""
    rows = [
        [name, arm.name, f"{on.after:.3f}", estimate(on.delta, on.ci), estimate(on.after - on.before, on.gain_ci)]
        for arm in result.arms
        for name, on in arm.sets.items()
    ]
    return sorted(rows, key=lambda row: row[0])


def pass_at_k_rows(result: AblationResult) -> list[list[str]]:
    """Return the table of pass@k with its headings first, or nothing if no arm has it."""
    rows = [
        [arm.name, f"pass@{at.k}", f"{at.start:.3f}", f"{at.score:.3f}", estimate(at.delta, at.ci)]
        for arm in result.arms
        if (at := arm.pass_at_k)
    ]
    return [["arm", "measure", "at fork", "at end", "against control"], *rows] if rows else []


def arm_cells(arm: ArmSummary) -> list[str]:
    score = f"{arm.scores[max(arm.scores)]:.3f}" if arm.scores else ""
    outcome = "worse" if arm.status == "no-gain" and arm.ci and arm.ci[1] < 0 else OUTCOMES[arm.status]
    figures = [str(arm.step), score, estimate(arm.delta, arm.ci), estimate(arm.gain, arm.gain_ci)]
    return [arm.name, format_changes(arm.changes) or "no change", *figures, outcome]


def describe_method(result: AblationResult) -> str:
    seeds = (
        "With one seed, they cover the noise of the held-out set, and not that of training."
        if result.seeds == 1
        else f"They cover the items and {result.seeds} seeds."
    )
    return (
        f"It took {result.steps_spent} of {counted(result.budget, 'step')}. The intervals are at "
        f"{100 * result.confidence:.4g}%, to allow for the number of arms and looks. {seeds}"
    )


def describe_untried(result: AblationResult) -> str:
    untried = ", ".join(f"`{format_changes(changes)}`" for changes in result.untried)
    return (
        f"Not tried: {untried}. The same command with a larger --budget goes on from here."
        if untried and result.verdict == "unresolved"
        else ""
    )


def render_result(result: AblationResult, width: int) -> Group:
    title = Text.assemble(
        (f"{result.verdict.upper()} ", STYLES[result.verdict]), with_code(line(headline(result), "bold"))
    )
    parts: list[RenderableType] = [title, with_code(line(result.summary))]
    for check in (check for check in result.checks if check.cause):
        rows = [(check.name, describe_check(check)), *(("-", example) for example in check.examples)]
        parts += [Text(), labelled([*rows, ("fix", describe_fix(check))])]
    if trained := [arm for arm in result.arms if arm.scores or arm.error]:
        parts += [Text(), _render_arms(trained, width)]
        if passes := pass_at_k_rows(result):
            parts += [Text(), table(passes[0], ([*map(line, row)] for row in passes[1:]), text_columns=(0, 1))]
        parts += [Text(), line(describe_method(result), "dim")]
    if cells := [[line(cell) for cell in row] for row in set_rows(result)]:
        parts += [Text(), table(SET_HEADINGS, cells, text_columns=(0, 1))]
    errors = [f"{arm.name}: {arm.error}" for arm in result.arms if arm.error]
    parts += [with_code(line(note, "dim")) for note in (*errors, describe_untried(result), *result.notes) if note]
    return Group(*parts)


def _render_arms(arms: Sequence[ArmSummary], width: int) -> RenderableType:
    """Return a table or, on a narrow screen, a few lines for each arm."""
    rows = [arm_cells(arm) for arm in arms]
    if sum(max(map(len, column)) + 2 for column in zip(HEADINGS, *rows, strict=True)) <= width:
        return table(HEADINGS, ([line(cell) for cell in row] for row in rows), text_columns=(0, 1, 6))
    lines = []
    for name, change, step, score, lead, gain, outcome in rows:
        lines.append((line(name, "bold"), line(f"{change}: {outcome}".removesuffix(": "))))
        figures = [score and f"{score} at step {step}", lead and f"{lead} against the control", gain and f"gain {gain}"]
        lines += [(Text(), line(", ".join(filter(None, figures)), "dim"))] if score else []
    return hanging(lines)


def render_ablation_page(result: AblationResult, subject: str, logs: Sequence[tuple[ArmSummary, Run]]) -> str:
    """Return a page with the verdict, the arms' table, and their curves overlaid."""
    from whyrl.doctor.report.page import CHART_SCRIPTS, chart_variables, script_variables, template_environment

    runs = [_with_held_out_scores(arm, run) for arm, run in logs]
    # The arms share the parent's history, so the charts mark only the fork, and no arm's own onsets.
    diagnoses = [
        replace(diagnose_run(run), verdict="at-risk", last_good_step=result.fork_step, findings=[]) for run in runs
    ]
    words = {
        each.__name__: each
        for each in (headline, arm_cells, describe_check, describe_fix, describe_method, describe_untried)
    }
    return (
        template_environment()
        .get_template("ablation.html")
        .render(
            result=result,
            subject=subject,
            tone=TONES[result.verdict],
            headings=HEADINGS,
            set_headings=SET_HEADINGS,
            set_rows=set_rows(result),
            pass_at_k=pass_at_k_rows(result),
            **words,
            **chart_variables(runs, diagnoses, first="eval/heldout"),
            **script_variables(CHART_SCRIPTS if runs else ()),
        )
    )


def _with_held_out_scores(arm: ArmSummary, run: Run) -> Run:
    """Return an arm's log under the arm's name, with the scores that it was judged by in place of any others."""
    steps, values = np.array(list(arm.scores), dtype=np.int64), np.array(list(arm.scores.values()))
    signals = {name: signal for name, signal in run.until(arm.step).signals.items() if not name.startswith("eval/")}
    signals["eval/heldout"] = Signal("eval/heldout", steps, values)
    name = f"{arm.name} {format_changes(arm.changes)}".strip()
    return replace(run, name=name, signals=signals, eval_items={}, activity=Activity(), samples=[], crash=None)
