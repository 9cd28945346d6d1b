"""The console logger prints a run's progress, warnings and result, all to standard error."""

import shlex
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from statistics import median
from typing import Any

from rich.console import Console
from rich.text import Text

from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.doctor.report.findings import render_findings
from whyrl.envs import calls
from whyrl.envs.transcript import opening_length
from whyrl.files.text import printable
from whyrl.formatting import counted
from whyrl.recipe.schema import Recipe
from whyrl.runs.folder import RunFolder
from whyrl.runs.measurement import Measurement
from whyrl.runs.records import Intervention, read_interventions, read_result
from whyrl.stats.intervals import Estimate, mean_interval, score_range
from whyrl.trainer.learner.learner import Learner
from whyrl.trainer.result import EvalGain, TrainResult
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

# Each metric has a heading and a format.
COLUMNS = {
    "reward": ("reward", ".3f"),
    "zero_variance": ("zero var", ".0%"),
    "entropy": ("entropy", ".3f"),
    "response_length": ("length", ".1f"),
    "turns": ("turns", ".1f"),
    "teacher_kl": ("teacher KL", ".3f"),
    "truncated": ("truncated", ".0%"),
    "grad_norm": ("grad", ".3g"),
    "mismatch": ("mismatch", ".4f"),
    "time/step": ("seconds", ".1f"),
}
SFT_COLUMNS = {"loss": ("loss", ".4f"), "grad_norm": COLUMNS["grad_norm"], "time/step": COLUMNS["time/step"]}
SAMPLE_EVERY = 10  # steps
MISMATCH_ALARM = 0.1  # This is in nats per token. Rounding to bf16 alone gives about 0.01.


def select_columns(recipe: Recipe) -> dict[str, tuple[str, str]]:
    if recipe.algorithm.is_supervised:
        return SFT_COLUMNS
    applies = {
        "turns": recipe.has_environment,
        "teacher_kl": bool(recipe.teacher.name),
        "zero_variance": not recipe.algorithm.is_teacher_only,
    }
    return {name: column for name, column in COLUMNS.items() if applies.get(name, True)}


class ConsoleLogger:
    def __init__(self, recipe: Recipe, quiet: bool = False) -> None:
        self.recipe = recipe
        self.console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.columns = select_columns(recipe)
        self.seconds: list[float] = []
        self.warned: set[str] = set()
        self.needs_heading = True

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style))
        self.needs_heading = True

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            self.say(f"Warning: {text}", "yellow")

    def working(self, what: str) -> AbstractContextManager[Any]:
        return self.console.status(Text(what)) if self.console.is_terminal else nullcontext()

    def started(self, setup: RunSetup, learner: Learner, step: int) -> None:
        recipe, algorithm, model = self.recipe, self.recipe.algorithm, learner.policy.model
        trained = sum(weight.numel() for weight in learner.weights.values())
        precision = str(model.dtype).removeprefix("torch.")
        self.say(f"{recipe.model.name}: training {trained:,} weights on {model.device} in {precision}", "bold")
        if not algorithm.is_supervised:
            axes = f"{algorithm.baseline}, {algorithm.ratio} ratio, {algorithm.clip}, {algorithm.reduction}"
            if algorithm.is_teacher_only:
                axes = f"{recipe.teacher.kl} KL to {recipe.teacher.name}"
            shape = f"{counted(recipe.rollout.prompts, 'prompt')} x {counted(recipe.rollout.group_size, 'completion')}"
            self.say(f"{algorithm.name} ({axes}): {counted(recipe.train.steps, 'step')} of {shape}")
        for name, source in setup.mixture.items():
            share = setup.weights[name] / sum(setup.weights.values())
            self.say(f"Source {name}: {counted(source.size, 'row')}, {share:.0%} of the prompts")
        if (calls := setup.chat.with_tools(setup.tools).calls) and not algorithm.is_supervised:
            self.say(f"Tool calls: {calls.name}")
        for note in learner.policy.notes:
            self.say(note, "yellow")
        if step >= 0:
            self.say(f"Resuming after step {step}.")

    def warm_start(self, step: int, steps: int, loss: float) -> None:
        if step == 1 or step == steps or step % 10 == 0:
            self.say(f"Warm start {step}/{steps}: loss {loss:.4f}")

    def evaluated(self, step: int, name: str, measurement: Measurement) -> None:
        when, scores = f"at step {step}" if step else "before training", list(measurement.scores.values())
        result = format_estimate(mean_interval(scores), score_range(scores)) if measurement.is_scored else "no score"
        notes = [counted(len(scores), "item")]
        if len(scores) < len(measurement.samples):
            notes[0] += f" in {len(measurement.samples):,} rows"
        if measurement.unscored:
            notes.append(f"{counted(measurement.unscored, 'unscored sample')} taken at the lowest score")
        if measurement.accuracy is not None:
            notes.append(f"accuracy {measurement.accuracy:.1%}")
        self.say(f"{name} {when}: {result}, {', '.join(notes)}", "cyan")

    def step(self, step: int, metrics: Mapping[str, float], episodes: list[Episode]) -> None:
        if not episodes:
            return
        if self.needs_heading:
            headings = "".join(f"{heading:>{max(8, len(heading) + 1)}}" for heading, _ in self.columns.values())
            self.say(f"{'step':>7}{headings}{'left':>8}", "dim")
        self.seconds = [*self.seconds[-9:], metrics["time/step"]]
        left = timedelta(seconds=round(median(self.seconds) * (self.recipe.train.steps - step)))
        cells = "".join(
            f"{format(metrics[name], spec) if name in metrics else '-':>{max(8, len(heading) + 1)}}"
            for name, (heading, spec) in self.columns.items()
        )
        self.say(f"{f'{step}/{self.recipe.train.steps}':>7}{cells} {left}")
        self.needs_heading = False
        self.print_warnings(metrics, episodes)
        if not self.recipe.algorithm.is_supervised and (step == 1 or step % SAMPLE_EVERY == 0):
            self.print_samples(episodes)

    def print_warnings(self, metrics: Mapping[str, float], episodes: list[Episode]) -> None:
        if error := next((episode.error for episode in episodes if episode.error), None):
            self.warn_once("grader", f"{metrics.get('unscored', 0):.0%} of episodes are unscored. {error}")
        elif metrics.get("unscored") == 1:
            self.warn_once("grader", "no episode could be scored. Check the reference answers and the reward function.")
        if error := next((e.extra["verifier_error"] for e in episodes if "verifier_error" in e.extra), None):
            self.warn_once("verifier", f"{error} `verifier/unscored` counts the episodes left without a score.")
        if not metrics["grad_norm"] < float("inf"):
            self.warn_once("finite", "a gradient was not finite, so its update was not applied.")
        if metrics.get("mismatch", 0) > MISMATCH_ALARM and not metrics.get("staleness"):
            self.warn_once("mismatch", "sampler and trainer disagree. See `whyrl explain sampler-mismatch`.")
        if metrics.get("correction/weight", 1) < 0.5:
            self.warn_once("correction", "the correction removes most of the gradient. Try a token-level one.")

    def print_samples(self, episodes: list[Episode]) -> None:
        """Print the best and the worst completion of the first prompt."""
        group = sorted((e for e in episodes if e.group == episodes[0].group), key=lambda e: -(e.reward or 0))
        first = group[0]  # An environment may write the whole prompt.
        prompt = first.problem.prompt or first.messages[: opening_length(first.messages, len(first.turns))] or ""
        self.say(f"  {self.excerpt(prompt if isinstance(prompt, str) else prompt[-1]['content'])}", "bold")
        for episode in group[:1] + group[1:][-1:]:
            reward = "  n/a" if episode.reward is None else f"{episode.reward:5.2f}"
            self.say(
                f"  {reward}  {self.excerpt(format_tool_calls(episode))}",
                "green" if (episode.reward or 0) > 0 else "red",
            )

    def excerpt(self, text: str) -> str:
        line, half = " ".join(text.split()), max(10, self.console.width // 2 - 8)
        return line if len(line) <= 2 * half + 5 else f"{line[:half]} ... {line[-half:]}"

    def finding(self, finding: Finding) -> None:
        self.say("")
        self.console.print(render_findings([finding], causes=1), soft_wrap=False)
        self.say("")

    def intervened(self, record: Intervention) -> None:
        if record.action == "rollback":
            why = f" for {record.cause}" if record.cause else ""
            self.say(
                f"Guard: back to step {record.back_to}, changing {record.change}{why}. {record.reason}".strip(),
                "bold yellow",
            )
        else:
            self.say(f"Guard: stopped at step {record.step} for {record.symptom}. {record.reason}", "bold red")

    def diagnosed(self, diagnosis: Diagnosis) -> None:
        self.say("")
        self.say(f"Doctor: {diagnosis.verdict}. {diagnosis.summary}")

    def ended(self, result: TrainResult, resume: str) -> None:
        if result.interrupted_by:
            saved = "before training began" if result.step is None else f"and saved after step {result.step}"
            self.say(f"Stopped {saved}. To go on: {resume}", "yellow")
            return
        folder = RunFolder(result.folder)
        if (exported := read_result(folder)) and exported.model_step != exported.step:
            self.say(
                f"The model and its scores are those of step {exported.model_step}. {exported.reason}", "bold yellow"
            )
        for name, gain in result.evals.items():
            self.say(f"{name}: {format_gain(gain)}", "bold")
            for confound in gain.confounds:
                self.say(f"  No verdict can be given. {confound}", "yellow")
            if self.recipe.is_self_graded(name) and not gain.confounds:
                self.say("  The training reward gave these scores. `eval.grader` names an independent grader.")
        for finding in result.preflight:
            if finding.severity == "critical" and not result.evals.keys() & set(finding.invalid_sets):
                self.say(f"The run began with the critical finding {finding.id}. {finding.evidence}", "yellow")
        if not result.halted and (missing := self.recipe.eval_sets.keys() - result.evals.keys()):
            self.say(
                f"{', '.join(sorted(missing))}: no gain can be given. The grader changed, or scored nothing.", "yellow"
            )
        if best := result.best:
            self.say(f"Best checkpoint: {best.checkpoint}, chosen on half of {self.recipe.target_set}.")
            self.say(f"  On the other half: {format_gain(best.gain)}")
        if result.halted and (good := read_interventions(folder)[-1].back_to) is not None:
            self.say(f"Last good checkpoint: {folder.checkpoint(good)}")
        for label, name in (("Model", "model"), ("Report", "report.html"), ("Postmortem", "postmortem.md")):
            if (result.folder / name).exists():
                self.say(f"{label}: {result.folder / name}")
        if result.verdict in ("broken", "stalled") and self.recipe.eval_sets:
            command = ["whyrl", "ablate", str(result.folder), "--out", f"{result.folder}-why"]
            self.say(f"To prove the cause: {shlex.join(command)}")


def format_tool_calls(episode: Episode) -> str:
    made = [f"{call.name or '?'}({', '.join(map(str, call.arguments.values()))})" for call in calls(episode.messages)]
    return " > ".join([*made, episode.completion])


def format_estimate(estimate: Estimate, scale: tuple[float, float]) -> str:
    if scale == (0, 1):
        return f"{estimate.mean:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"
    return f"{estimate.mean:.3g} (95% interval {estimate.low:.3g} to {estimate.high:.3g})"


def format_gain(gain: EvalGain) -> str:
    low, high = gain.ci
    if gain.scale == (0, 1):
        moved = f"{100 * gain.delta:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
        return f"{gain.verdict}, {gain.before:.1%} to {gain.after:.1%} on {counted(gain.n, 'item')}: {moved}"
    moved = f"{gain.delta:+.3g} ({low:+.3g} to {high:+.3g})"
    accuracy = f"; accuracy {gain.accuracy[0]:.1%} to {gain.accuracy[1]:.1%}" if gain.accuracy else ""
    return f"{gain.verdict}, {gain.before:.3g} to {gain.after:.3g} on {counted(gain.n, 'item')}: {moved}{accuracy}"
