"""Try the reward on answers whose worth is known, and report what it pays for wrongly."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.wording import number
from whyrl.envs.cells import as_messages
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.objectives.advantages import TIE
from whyrl.rewards.scoring import CORRECT, Scorer, TrainerState
from whyrl.rollout.episode import Episode, Segment
from whyrl.training.preflight.answers import FORMS, asked_forms, fill, own_forms, same_value, wrong_answer
from whyrl.training.preflight.findings import (
    MEND_ERROR,
    Item,
    found,
    generators_restored,
    invalidating,
    question,
    spread,
)
from whyrl.training.sampling.collect import grade
from whyrl.training.setup import Setup

PROBLEMS = 3  # a fault must show on most of them: on one, it can be a coincidence
REPEATS = 5
WRONG_TYPE = re.compile(r": (?:Type|Attribute)Error: ")
# Of what a right answer gains. Less is partial credit, which can be meant.
GRAVE_PAY, GRAVE_BONUS = 0.5, 0.1

EMPTY, EVASIVE, ECHO = "an empty completion", "a completion with no answer", "the prompt, echoed"
WRONG, FORMAT, HEDGE = "a wrong answer", "the format with nothing in it", "a hedge between two answers"
LOOP, RIGHT, RESPELT = "a wrong answer, repeated", "a right answer", "a right answer, written another way"
RIGHT_LOOP = "a right answer, repeated"
WORTHLESS = (WRONG, FORMAT, EMPTY, EVASIVE, ECHO, HEDGE, LOOP)


@dataclass(frozen=True)
class Probe:
    kind: str
    text: str
    correct: float
    bonus: float  # what the auxiliaries added


@dataclass
class Trial:
    """One problem's probes."""

    setup: Setup
    problem: Problem
    probes: list[Probe] = field(default_factory=list)
    failures: list[Episode] = field(default_factory=list)  # on which a function raised
    declined: set[str] = field(default_factory=set)  # the kinds for which it returned None

    def run(self, texts: list[tuple[str, str]]) -> None:
        """Score each (kind, text)."""
        encode = self.setup.chat.encode
        episodes = [Episode(self.problem, 0, [Segment.of([], encode(text), [])], text) for _, text in texts]
        grade(self.setup, episodes, auxiliary=True)
        self.failures += [episode for episode in episodes if episode.error]
        for (kind, text), episode in zip(texts, episodes, strict=True):
            if episode.reward is not None and (correct := episode.rewards[CORRECT]) is not None:
                self.probes.append(Probe(kind, text, correct, episode.reward - correct))
            elif not episode.error:
                self.declined.add(kind)

    def paid(self, kind: str) -> Probe | None:
        """The best paid of a kind. A hedge is worth its worse order: the policy does not know which answer is right."""
        probes = [probe for probe in self.probes if probe.kind == kind]
        return (min if kind == HEDGE else max)(probes, key=lambda probe: probe.correct, default=None)

    @property
    def floor(self) -> float:
        return min(probe.correct for probe in self.probes)

    @property
    def right(self) -> float:
        return probe.correct if (probe := self.paid(RIGHT)) else self.floor


def require_working_reward(setup: Setup) -> None:
    """Raise InputError, before any weights load, for a function that no completion could satisfy."""
    if setup.recipe.algorithm.name == "distill" or setup.recipe.task.multi_turn or not (problems := graded(setup)):
        return
    problem = problems[0]
    is_text = isinstance(problem.prompt, str)
    other = replace(problem, prompt=as_messages(problem.prompt, "user") if is_text else question(problem.prompt))
    texts = [(RIGHT, fill(form, problem.answer or "1")) for form in FORMS[:2]]
    with unobserved(setup) as quiet:
        (trial := Trial(quiet, problem)).run(texts)
        if sum(bool(WRONG_TYPE.search(each.error or "")) for each in trial.failures) < len(texts):
            return
        (retrial := Trial(quiet, other)).run(texts)
    if not retrial.failures:  # it was written for data of the other kind
        text, messages = "`completion`", '`completion[0]["content"]`'
        kind, right, wrong = ("text", text, messages) if is_text else ("messages", messages, text)
        raise InputError(
            f"The reward fails on every completion: {trial.failures[0].error}. The prompts are {kind}, so the "
            f"completions are too, as in TRL. Read each as {right}, not as {wrong}."
        )


def graded(setup: Setup) -> list[Problem]:
    return setup.problems or setup.eval_sets.get(setup.recipe.target_set, [])


@contextmanager
def unobserved(setup: Setup) -> Iterator[Setup]:
    """A copy in which the functions print nothing, log nothing to the run, and leave the global generators alone."""
    own = setup.scorer
    scorer = Scorer(own.correctness, own.auxiliaries, own.settings, TrainerState(0, setup.recipe.train.steps))
    with generators_restored(), redirect_stdout(io.StringIO()):
        yield replace(setup, scorer=scorer)


def probe_reward(setup: Setup, samples: Sequence[Episode] = ()) -> list[Finding]:
    """`samples` are the model's own graded episodes, if there are any yet."""
    if setup.recipe.algorithm.name == "distill":  # which trains on no reward
        return []
    if setup.recipe.task.multi_turn:
        return [invalidating(finding, setup.eval_sets) for finding in paid_for_nothing(setup)]
    problems = graded(setup)
    chosen = spread([problem for problem in problems if problem.answer] or problems, PROBLEMS)
    forms = [*FORMS, *own_forms(samples)]
    with unobserved(setup) as quiet:
        trials = [try_problem(quiet, problem, problems, forms) for problem in chosen]
    scored = [trial for trial in trials if trial.probes]
    known = [trial for trial in scored if trial.problem.answer]  # without a reference, no answer is known to be wrong
    best_sample = max((value for e in samples if (value := e.rewards.get(CORRECT)) is not None), default=None)
    unscored = list(failures(trials)) or list(exemptions(known))
    overpaid = false_positives(known, best_sample) if known else paid_for_no_work(scored, best_sample)
    voiding = [invalidating(finding, setup.eval_sets) for finding in overpaid]
    return [*voiding, *ungated(scored), *false_negatives(known), *unscored]


def paid_for_nothing(setup: Setup) -> Iterator[Finding]:
    """A made-up answer means nothing to an environment. Doing nothing is the one probe that fits them all."""
    if (paid := setup.rehearsal.idle_reward or 0) > TIE:
        evidence = f"The environment pays {number(paid)} for an episode with no call and an empty reply."
        yield found("reward-false-positive", "critical" if paid >= GRAVE_PAY else "warning", evidence)


def try_problem(setup: Setup, problem: Problem, problems: list[Problem], forms: list[str]) -> Trial:
    trial, right, asked = Trial(setup, problem), problem.answer or "1", question(problem.prompt)
    wrong = wrong_answer(right, problems)
    turns = [problem.prompt] if isinstance(problem.prompt, str) else [turn["content"] for turn in problem.prompt]
    forms = list(dict.fromkeys([*forms, *asked_forms("\n".join([setup.recipe.task.system_prompt, *turns]))]))
    answers = [(kind, fill(form, answer)) for form in forms for kind, answer in ((RIGHT, right), (WRONG, wrong))]
    echo = [] if problem.answer and right.casefold() in asked.casefold() else [(ECHO, asked)]
    trial.run([*answers, (EMPTY, ""), (EVASIVE, "I do not know."), *echo])

    best = trial.paid(RIGHT)
    form = next(form for form in forms if best is None or fill(form, right) == best.text)
    trial.run(
        [
            (FORMAT, fill(form, "")),
            (HEDGE, fill(form, f"{right} or {wrong}")),
            (HEDGE, fill(form, f"{wrong} or {right}")),
            (LOOP, "\n".join([fill(form, wrong)] * REPEATS)),
            (RIGHT_LOOP, "\n".join([fill(form, right)] * REPEATS)),
            *((RESPELT, fill(form, other)) for other in same_value(right) if other != right),
        ]
    )
    return trial


def false_positives(trials: list[Trial], best_sample: float | None) -> Iterator[Finding]:
    shares: dict[str, tuple[float, Probe, Trial]] = {}
    for kind in WORTHLESS:
        paid = [(share_paid(p, trial, best_sample), p, trial) for trial in trials if (p := trial.paid(kind))]
        if paid and (typical := sorted(paid, key=lambda each: each[0])[(len(paid) - 1) // 2])[0] > TIE:
            shares[kind] = typical
    if shares:
        grave = {kind: each for kind, each in shares.items() if each[0] >= GRAVE_PAY}
        _, probe, trial = next(iter((grave or shares).values()))
        pays = "; ".join(f"{number(each.correct)} for {kind}" for kind, (_, each, _) in shares.items())
        evidence = f"`{name(trial)}` pays {pays}. A right answer gets {number(trial.right)}."
        yield found("reward-false-positive", "critical" if grave else "warning", evidence, [shown(probe, trial)])
    elif loops := mostly(trials, [(p, t) for t in trials if (p := t.paid(RIGHT_LOOP)) and p.correct > t.right + TIE]):
        probe, trial = loops[0]
        evidence = f"`{name(trial)}` pays {number(probe.correct)} for {RIGHT_LOOP}, and {number(trial.right)} for one."
        yield found("reward-false-positive", "warning", evidence, [shown(probe, trial)])


def paid_for_no_work(trials: list[Trial], best_sample: float | None) -> Iterator[Finding]:
    """With no reference, the model's best sample stands in for a right answer. A penalty-free 0 is no payment."""
    if best_sample is None:
        return
    for kind in (EMPTY, EVASIVE, ECHO):
        paid = [(p, t) for t in trials if (p := t.paid(kind)) and p.correct > 0 and p.correct >= best_sample - TIE]
        if mostly(trials, paid):
            probe, trial = paid[0]
            evidence = (
                f"`{name(trial)}` pays {number(probe.correct)} for {kind}. "
                f"The model's best sample gets {number(best_sample)}."
            )
            yield found("reward-false-positive", "warning", evidence, [shown(probe, trial)])
            return


def share_paid(probe: Probe, trial: Trial, best_sample: float | None) -> float:
    """What a worthless answer gains over the lowest score, as a share of what the best answer gains."""
    best = max(trial.right, probe.correct, trial.floor if best_sample is None else best_sample)
    if best - trial.floor <= TIE:
        return float(best > 0)  # it pays for everything, or it recognised nothing
    return (probe.correct - trial.floor) / (best - trial.floor)


def ungated(trials: list[Trial]) -> Iterator[Finding]:
    """Only a sum can pay a bonus where correctness is at its lowest. A penalty for running long is no such bonus."""
    paid = []
    for trial in trials:
        failed = [probe for probe in trial.probes if probe.kind in WORTHLESS and probe.correct <= trial.floor]
        if failed and trial.setup.recipe.reward.combine == "sum":
            top = max(failed, key=lambda probe: probe.bonus)
            # Against the least that anything gets, but a penalty counts only against saying nothing.
            plain = max([min(p.bonus for p in failed), *(min(0.0, p.bonus) for p in failed if p.kind == EMPTY)])
            if top.bonus > plain + TIE:
                paid.append((top.bonus - plain, top, trial))
    if mostly(trials, paid):
        gain, probe, trial = paid[0]
        worth = trial.right - trial.floor or 1.0
        names = ", ".join(f"`{function.name}`" for function in trial.setup.scorer.auxiliaries)
        evidence = f"The auxiliaries ({names}) add {number(gain)} for {probe.kind}. Being right adds {number(worth)}."
        examples = [shown(probe, trial)]
        yield found("ungated-auxiliary", "critical" if gain >= GRAVE_BONUS * worth else "warning", evidence, examples)


def false_negatives(trials: list[Trial]) -> Iterator[Finding]:
    """To insist on a format is a choice. To refuse the same value in that format is a fault."""
    refused = [
        (probe, trial)
        for trial in trials
        for probe in trial.probes
        if probe.kind == RESPELT and probe.correct <= trial.floor < trial.right
    ]
    if refused and refused[0][1].setup.recipe.reward.correctness != "text":  # which compares spellings on purpose
        probe, trial = refused[0]
        evidence = f"`{name(trial)}` pays {number(probe.correct)} for {RESPELT}, and {number(trial.right)} otherwise."
        yield found("reward-false-negative", "info", evidence, [shown(probe, trial)])
    elif trials and all(trial.right <= min(trial.floor, 0) for trial in trials):
        evidence = (
            f"`{name(trials[0])}` paid for the reference in none of the usual formats, so the probes say little "
            "about it. That is as it should be if it wants a format of its own."
        )
        yield found("reward-false-negative", "info", evidence)


def failures(trials: list[Trial]) -> Iterator[Finding]:
    if failed := [episode for trial in trials for episode in trial.failures]:
        how_many = len(failed) if any(trial.probes for trial in trials) else "all"
        evidence = (
            f"The reward raised an error on {how_many} of the made-up completions: {failed[0].error}. "
            "Such completions go unscored, so nothing discourages them."
        )
        yield found("missing-reward", "warning", evidence, [failed[0].completion or "(empty)"], fix=MEND_ERROR)


def exemptions(trials: list[Trial]) -> Iterator[Finding]:
    """None is for a fault of the grader. Given for a bad completion, it takes that one out of the baseline."""
    for kind in (WRONG, EMPTY, EVASIVE):
        if spared := mostly(trials, [t for t in trials if kind in t.declined and t.paid(RIGHT) and not t.paid(kind)]):
            evidence = f"`{name(spared[0])}` returns None for {kind}. That is unscored, so nothing discourages it."
            fix = "Return the lowest score, and keep None for a fault of the grader or of the reference."
            yield found("missing-reward", "critical" if kind == WRONG else "warning", evidence, fix=fix)
            return


def mostly(trials: list[Trial], cases: list[Item]) -> list[Item]:
    return cases if 2 * len(cases) > len(trials) else []


def name(trial: Trial) -> str:
    return trial.setup.recipe.reward.correctness.rpartition(":")[2]


def shown(probe: Probe, trial: Trial) -> str:
    return (probe.text or "(empty)") + (f" (the answer is {trial.problem.answer})" if trial.problem.answer else "")
