"""The terminal views of `whyrl check`, `eval`, `compare`, `promote` and `vet`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from whyrl.cli.output import console
from whyrl.doctor.report.findings import render_findings
from whyrl.doctor.report.rich_text import hanging, labelled, line, print_view, table
from whyrl.formatting import counted, interval, mean_with_interval

if TYPE_CHECKING:  # some of these import PyTorch
    from whyrl.evaluation.promote import GateResult
    from whyrl.evaluation.standalone import EvalResult
    from whyrl.evaluation.vet import SamplerGate
    from whyrl.stats.paired import Comparison
    from whyrl.trainer.preflight.full_check import PreflightReport

GOOD_VERDICTS = ("go", "better", "promote", "adopt", "passed")
BAD_VERDICTS = ("fix-first", "worse", "reject", "failed", "unmeasured")


def show_preflight(report: "PreflightReport", recipe: str, teachable: Path | None) -> None:
    from whyrl.trainer.preflight.memory.terminal import render_estimate

    verdict = "too few to tell" if report.verdict == "too-few-to-tell" else report.verdict
    parts = [_headline(verdict, line(recipe, "bold")), labelled(_preflight_rows(report, teachable))]
    memory = [Text(), render_estimate(report.memory)] if report.memory else []
    print_view(console(), *parts, *memory, *([Text(), render_findings(report.findings)] if report.findings else []))


def _preflight_rows(report: "PreflightReport", teachable: Path | None) -> Iterator[tuple[str, str]]:
    if sampled := report.sampled:
        yield "Sampled", f"{sampled.episodes:,} completions in {counted(sampled.groups, 'group')}; intervals are 95%"
        yield "Score", mean_with_interval(sampled.score, ".3f") if sampled.score.n else "nothing was scored"
        for name, source in sampled.sources.items():
            score = mean_with_interval(source.score, ".3f") if source.score.n else "nothing was scored"
            varied = f"{source.varied} of {counted(source.groups, 'group')} with reward variance"
            yield "Source", f"{name}: {score}, {varied}" if source.groups else f"{name}: not sampled"
        uniform = f"{sampled.all_wrong:.0%} are all wrong, {sampled.all_right:.0%} all right"
        yield "Groups", f"{mean_with_interval(sampled.teaching, '.0%')} have reward variance, {uniform}"
        no_answer = "" if sampled.no_answer is None else f", {sampled.no_answer:.0%} finished with no answer"
        endings = f"{sampled.truncated:.0%} truncated{no_answer}, {sampled.unscored:.0%} unscored"
        yield "Completions", f"{sampled.response_length:.0f} tokens on average, {endings}"
    if teacher := report.teacher:
        yield "KL to teacher", f"{mean_with_interval(teacher.kl, '.3f')} nats per token"
        if comparison := teacher.contest:
            wins = comparison.teacher_only
            scores = f"it scores {comparison.teacher:.3f}, and the student {comparison.student:.3f}"
            yield "Teacher", f"alone solves {mean_with_interval(wins, '.0%')} of {counted(wins.n, 'task')}; {scores}"
        if teacher.stand_in_kl:
            yield "Stand-in", f"{mean_with_interval(teacher.stand_in_kl, '.3f')} nats per token from the full teacher"
    if report.verifier:
        yield "Verifier", report.verifier.describe()
    checks = ", ".join(f"{name.replace('_', ' ')} {'ok' if ok else 'FAILED'}" for name, ok in report.seams.items())
    yield ("Consistency", checks) if checks else ("Skipped", "sampling, the reward checks and the consistency checks")
    if report.teachable is not None:
        wrote = f"Wrote {counted(report.teachable, 'prompt')} to {teachable}. Train on them with "
        wrote += f"--set task.train={teachable}"
        yield "Teachable", wrote if report.teachable else "No prompt's rewards vary, so nothing was written."
    elif sampled and 0 < sampled.teaching.mean < 0.5:
        yield "More", "--limit 0 --write-teachable FILE.jsonl keeps only the prompts whose rewards vary."
    if report.doubt and report.verdict != "fix-first":
        yield "Undecided", report.doubt


def show_eval_result(result: "EvalResult", out: Path) -> None:
    score = f"{mean_with_interval(result.score, '.3f')} on {counted(result.score.n, 'item')}, with a 95% interval"
    rows = [
        ("accuracy" if result.pass_at_k else "mean score", score if result.score.n else "none"),
        ("accuracy", "" if result.accuracy is None or result.pass_at_k else f"{result.accuracy:.3f}"),
        *((f"pass@{k}", mean_with_interval(rate, ".3f")) for k, rate in result.pass_at_k.items() if k > 1),
        ("truncated", f"{result.truncated:.1%} of samples; the mean length is {result.response_length:.0f} tokens"),
        ("no answer", "" if result.no_answer is None else f"{result.no_answer:.1%}"),
        ("unscored", f"{result.unscored:.1%}" + (", counted as the lowest score" if result.unscored else "")),
        ("confounded", " ".join(result.confounds)),
        ("samples", str(out)),
    ]
    print_view(console(), labelled(rows))


def show_comparison(overall: "Comparison", sets: dict[str, "Comparison"], notes: list[str]) -> None:
    has_several = len(sets) > 1
    results = [*sets.items(), ("all items", overall)] if has_several else list(sets.items())
    headings = ["set", "items", "A", "B", "B - A", f"{100 * overall.confidence:.4g}% interval", "verdict"]
    rows: list[list[str | Text]] = []
    footer = [Text()]
    if overall.seeds != (1, 1):
        footer.append(line(f"Seeds: {overall.seeds[0]} in A, {overall.seeds[1]} in B."))
    for name, result in results:
        rows.append(_comparison_row(name, result))
        if result.verdict == "unresolved" and not (has_several and result is overall and result.confounds):
            footer.append(line((f"{name}: " if has_several else "") + _explain_unresolved(result)))
    print_view(console(), table(headings, rows, text_columns=(0, 6)), *footer, *(line(note, "dim") for note in notes))


def show_ranking(baseline: str, ranked: list[tuple[str, "Comparison"]], notes: list[str]) -> None:
    rows: list[list[str | Text]] = []
    footer = [Text(), line(f"A is {baseline}. The intervals allow for {len(ranked)} comparisons with it.")]
    for name, result in ranked:
        rows.append(_comparison_row(name, result))
        footer += [line(f"{name}: {_explain_unresolved(result)}")] if result.confounds else []
    headings = ["B", "items", "A", "B", "B - A", "interval", "verdict"]
    print_view(console(), table(headings, rows, text_columns=(0, 6)), *footer, *(line(note, "dim") for note in notes))


def _comparison_row(name: str, result: "Comparison") -> list[str | Text]:
    figures = [*(f"{mean:.3f}" for mean in result.means), f"{result.delta:+.3f}", interval(*result.ci, "+.3f")]
    return [line(name), str(result.n), *figures, Text(result.verdict, _verdict_style(result.verdict))]


def _explain_unresolved(result: "Comparison") -> str:
    if result.confounds:
        return "No verdict can be given. " + " ".join(result.confounds)
    if (plan := result.to_settle) is None and any(result.unscored):
        return "The scored samples show no gap. Make the grader score the others."
    if plan is None:
        return "Any gap is under 1% of the scale: more items or seeds would find nothing worth having."
    seeds = f" and {plan.seeds} seeds per arm" if plan.seeds > 1 else ""
    return f"If the true gap is {plan.delta:.3f}, about {counted(plan.items, 'item')}{seeds} would settle it."


def show_gates(verdict: str, subject: str, gates: Mapping[str, "GateResult | SamplerGate"]) -> None:
    rows = [
        (Text.assemble((f"{gate.status:<11}", _verdict_style(gate.status)), (name, "bold")), line(gate.evidence))
        for name, gate in gates.items()
    ]
    print_view(console(), _headline(verdict, line(subject)), Text(), hanging(rows))


def _headline(verdict: str, subject: Text) -> RenderableType:
    return Text.assemble((f"{verdict.upper()} ", _verdict_style(verdict)), subject)


def _verdict_style(verdict: str) -> str:
    return "bold green" if verdict in GOOD_VERDICTS else "bold red" if verdict in BAD_VERDICTS else "bold yellow"
