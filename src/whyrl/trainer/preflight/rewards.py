"""Try the reward on answers whose worth is known, and report what it pays for wrongly."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace

from whyrl.doctor.diagnosis import Finding
from whyrl.envs.fields import as_messages
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.formatting import number
from whyrl.rewards.scoring import CORRECT, Scorer, TrainerState
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.preflight.findings import (
    MEND_ERROR,
    Item,
    generators_restored,
    invalidating,
    make_finding,
    question,
    spread,
)
from whyrl.trainer.preflight.synthetic_answers import (
    FORMS,
    MixedBatch,
    asked_forms,
    fill,
    made_up,
    own_forms,
    same_value,
    score_mixed_batch,
    wrong_answer,
)
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

PROBLEMS = 3  # a fault must show on most of them: on one, it can be a coincidence
REPEATS = 5
WRONG_TYPE = re.compile(r": (?:Type|Attribute)Error: ")
# Of what a right answer gains. Less is partial credit, which can be meant.
GRAVE_PAY, GRAVE_BONUS = 0.5, 0.1
OFTEN = 0.15  # of the completions of a mixed batch

MEND_INVERTED = "Look for a swapped comparison or sign, such as `!=` for `==`. A right answer must score highest."
MEND_CONSTANT = "Call the function on one right and one wrong answer, and see why it returns the same for both."
MEND_UNSTABLE = "Return the scores in the order of the completions, and take any randomness out of the verdict."
MEND_PARTLY = "Run the function on the example. Where it cannot read the reference, return None and never a reward."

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
class RewardTrial:
    """One problem's probes."""

    setup: RunSetup
    problem: Problem
    probes: list[Probe] = field(default_factory=list)
    failures: list[Episode] = field(default_factory=list)  # on which a function raised
    declined: set[str] = field(default_factory=set)  # the kinds for which it returned None
    raised: set[str] = field(default_factory=set)  # the kinds on which it raised
    form: str = ""  # the format in which the right answer is paid best

    def run(self, texts: list[tuple[str, str]]) -> None:
        """Score each (kind, text)."""
        episodes = [made_up(self.setup, self.problem, text) for _, text in texts]
        compute_rewards(self.setup, episodes, auxiliary=True)
        self.failures += [episode for episode in episodes if episode.error]
        for (kind, text), episode in zip(texts, episodes, strict=True):
            if (correct := episode.rewards[CORRECT]) is not None:  # an auxiliary that raises must not hide it
                bonus = 0.0 if episode.reward is None else episode.reward - correct
                self.probes.append(Probe(kind, text, correct, bonus))
            else:
                (self.raised if episode.error else self.declined).add(kind)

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

    @property
    def baseline(self) -> float:
        """The score above which a completion is paid. To escape a penalty, such as one for length, is no payment."""
        empty = self.paid(EMPTY)
        unpenalised = max(self.floor, min(0.0, empty.correct)) if empty else self.floor
        return unpenalised if self.right > unpenalised + ZERO_VARIANCE_TOLERANCE else self.floor

    @property
    def is_constant(self) -> bool:
        return max(probe.correct for probe in self.probes) - self.floor <= ZERO_VARIANCE_TOLERANCE

    @property
    def is_inverted(self) -> bool:
        """Whether being right costs much in some format, and gains nothing in the best one."""
        right, wrong = ([probe.correct for probe in self.probes if probe.kind == kind] for kind in (RIGHT, WRONG))
        if not right or not wrong or max(right) > max(wrong) + ZERO_VARIANCE_TOLERANCE:
            return False
        losses = [paid - unpaid for unpaid, paid in zip(right, wrong, strict=False)]
        return min(losses) >= -ZERO_VARIANCE_TOLERANCE and max(losses) > max(
            ZERO_VARIANCE_TOLERANCE, GRAVE_PAY * (max(wrong) - self.floor) - ZERO_VARIANCE_TOLERANCE
        )


def require_working_reward(setup: RunSetup) -> None:
    """Raise InputError, before any weights load, for a function that no completion could satisfy."""
    if setup.recipe.algorithm.is_teacher_only or setup.recipe.task.multi_turn or not (problems := graded(setup)):
        return
    problem = problems[0]
    is_text = isinstance(problem.prompt, str)
    other = replace(problem, prompt=as_messages(problem.prompt, "user") if is_text else question(problem.prompt))
    texts = [(RIGHT, fill(form, problem.answer or "1")) for form in FORMS[:2]]
    with unobserved(setup) as quiet:
        (trial := RewardTrial(quiet, problem)).run(texts)
        if sum(bool(WRONG_TYPE.search(each.error or "")) for each in trial.failures) < len(texts):
            return
        (retrial := RewardTrial(quiet, other)).run(texts)
    if not retrial.failures:  # it was written for data of the other kind
        text, messages = "`completion`", '`completion[0]["content"]`'
        kind, right, wrong = ("text", text, messages) if is_text else ("messages", messages, text)
        raise InputError(
            f"The reward fails on every completion: {trial.failures[0].error}. The prompts are {kind}, so the "
            f"completions are too, as in TRL. Read each as {right}, not as {wrong}."
        )


def graded(setup: RunSetup) -> list[Problem]:
    return setup.problems or setup.eval_sets.get(setup.recipe.target_set, [])


@contextmanager
def unobserved(setup: RunSetup) -> Iterator[RunSetup]:
    """A copy in which the functions print nothing, log nothing to the run, and leave the global generators alone."""
    own = setup.scorer
    scorer = Scorer(own.correctness, own.auxiliaries, own.settings, TrainerState(0, setup.recipe.train.steps))
    with generators_restored(), redirect_stdout(io.StringIO()):
        yield replace(setup, scorer=scorer)


def probe_reward(setup: RunSetup, samples: Sequence[Episode] = ()) -> list[Finding]:
    """`samples` are the model's own graded episodes, if there are any yet."""
    if setup.recipe.algorithm.is_teacher_only:  # which trains on no reward
        return []
    findings = list(paid_for_nothing(setup)) if setup.recipe.task.multi_turn else []
    if not findings:
        findings = probe_function(setup, graded(setup), samples)
    if not any(problem.answer for problem in graded(setup)):  # the held-out references can still expose it
        known = next((items for items in setup.eval_sets.values() if any(each.answer for each in items)), [])
        findings += filter(is_overpayment, probe_function(with_scorer(setup, setup.scorer), known))
    self_graded = [name for name in setup.eval_sets if name not in setup.eval_scorers]
    findings = [invalidating(each, self_graded) if is_overpayment(each) else each for each in findings]
    return [*findings, *probe_graders(setup)]


def probe_graders(setup: RunSetup) -> Iterator[Finding]:
    """No policy is trained to exploit an `eval.grader`, so it is faulted only if it cannot tell right from wrong."""
    for eval_set, scorer in setup.eval_scorers.items():
        if ":" in setup.recipe.grader_of(eval_set):
            for finding in probe_function(with_scorer(setup, scorer), setup.eval_sets[eval_set]):
                if is_overpayment(finding) and finding.causes[0].fix in (MEND_INVERTED, MEND_CONSTANT, MEND_UNSTABLE):
                    yield invalidating(finding, [eval_set])


def is_overpayment(finding: Finding) -> bool:
    return finding.id == "reward-false-positive"


def with_scorer(setup: RunSetup, scorer: Scorer) -> RunSetup:
    """Return a copy that scores with the correctness function of `scorer` alone."""
    return replace(setup, scorer=replace(scorer, auxiliaries=[]))


def probe_function(setup: RunSetup, problems: list[Problem], samples: Sequence[Episode] = ()) -> list[Finding]:
    """Probe the setup's scorer on `problems`. An environment's own reward cannot be probed with made-up answers."""
    referenced = [problem for problem in problems if problem.answer]
    if not setup.scorer.correctness:
        return []
    forms = [*FORMS, *own_forms(samples)]
    with unobserved(setup) as quiet:
        trials = [try_problem(quiet, problem, problems, forms) for problem in spread(referenced or problems, PROBLEMS)]
        scored = [trial for trial in trials if trial.probes]
        known = scored if referenced else []  # without a reference, no answer is known to be wrong
        best = max(known, key=lambda trial: trial.right - trial.baseline, default=None)
        mixed = None
        if best and best.right > best.baseline + ZERO_VARIANCE_TOLERANCE:
            mixed = score_mixed_batch(quiet, referenced, best.form, best.baseline, best.right)
    best_sample = max((value for e in samples if (value := e.rewards.get(CORRECT)) is not None), default=None)
    overpaid = wrongly_paid(known, mixed, best_sample) if known else list(paid_for_no_work(scored, best_sample))
    if setup.recipe.task.multi_turn:  # there a function may rightly refuse, or fail on, an episode with no call
        return overpaid
    unscored = list(exemptions(known)) or list(failures(trials))
    return [*overpaid, *ungated(scored), *false_negatives(known, best_sample), *unscored]


def paid_for_nothing(setup: RunSetup) -> Iterator[Finding]:
    """A made-up answer means nothing to an environment. Doing nothing is the one probe that fits them all."""
    if (paid := setup.env_info.idle_reward or 0) > ZERO_VARIANCE_TOLERANCE:
        evidence = f"The environment pays {number(paid)} for an episode with no call and an empty reply."
        yield make_finding("reward-false-positive", "critical" if paid >= GRAVE_PAY else "warning", evidence)


def try_problem(setup: RunSetup, problem: Problem, problems: list[Problem], forms: list[str]) -> RewardTrial:
    trial, right, asked = RewardTrial(setup, problem), problem.answer or "1", question(problem.prompt)
    wrong = wrong_answer(right, problems)
    turns = [problem.prompt] if isinstance(problem.prompt, str) else [turn["content"] for turn in problem.prompt]
    forms = list(dict.fromkeys([*forms, *asked_forms("\n".join([setup.recipe.task.system_prompt, *turns]))]))
    answers = [(kind, fill(form, answer)) for form in forms for kind, answer in ((RIGHT, right), (WRONG, wrong))]
    echo = [] if problem.answer and right.casefold() in asked.casefold() else [(ECHO, asked)]
    trial.run([*answers, (EMPTY, ""), (EVASIVE, "I do not know."), *echo])

    best = trial.paid(RIGHT)
    trial.form = form = next(form for form in forms if best is None or fill(form, right) == best.text)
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


def wrongly_paid(trials: list[RewardTrial], mixed: MixedBatch | None, best_sample: float | None) -> list[Finding]:
    """Return the one finding that best explains why wrong answers are paid, if they are."""
    first = trials[0]
    if mixed and len(mixed.overpaid) >= max(2, OFTEN * mixed.wrong):
        episode = mixed.overpaid[0]
        examples = [f"{episode.problem.place}: {episode.completion} (the answer is {episode.problem.answer})"]
        evidence = (
            f"In one batch, `{name(first)}` pays {len(mixed.overpaid)} of {mixed.wrong} wrong answers as much as a "
            "right one."
        )
        if mixed.unstable >= OFTEN * mixed.texts > 0:
            evidence += f" Of {mixed.texts} completions that it saw twice, {mixed.unstable} got two different scores."
            return [make_finding("reward-false-positive", "critical", evidence, examples, fix=MEND_UNSTABLE)]
        if len(mixed.overpaid) < mixed.wrong:
            return [make_finding("reward-false-positive", "critical", evidence, examples, fix=MEND_PARTLY)]
    if inverted := mostly(trials, [trial for trial in trials if trial.is_inverted]):
        trial = inverted[0]
        wrong = trial.paid(WRONG) or trial.probes[0]
        right = min(probe.correct for probe in trial.probes if probe.kind == RIGHT)
        scores = f"{number(wrong.correct)} for {WRONG}, and {number(right)} for {RIGHT}"
        evidence = f"`{name(trial)}` is inverted: it pays {scores}."
        return [make_finding("reward-false-positive", "critical", evidence, [shown(wrong, trial)], fix=MEND_INVERTED)]
    if all(trial.is_constant and trial.floor > 0 and trial.paid(WRONG) for trial in trials):
        evidence = f"`{name(first)}` is constant: it pays {number(first.floor)} for right, wrong and empty answers."
        return [make_finding("reward-false-positive", "critical", evidence, fix=MEND_CONSTANT)]
    return list(false_positives(trials, best_sample))


def false_positives(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
    shares: dict[str, tuple[float, Probe, RewardTrial]] = {}
    for kind in WORTHLESS:
        paid = [(share_paid(p, trial, best_sample), p, trial) for trial in trials if (p := trial.paid(kind))]
        if (
            paid
            and (typical := sorted(paid, key=lambda each: each[0])[(len(paid) - 1) // 2])[0] > ZERO_VARIANCE_TOLERANCE
        ):
            shares[kind] = typical
    if shares:
        grave = {kind: each for kind, each in shares.items() if each[0] >= GRAVE_PAY}
        _, probe, trial = next(iter((grave or shares).values()))
        pays = "; ".join(f"{number(each.correct)} for {kind}" for kind, (_, each, _) in shares.items())
        evidence = f"`{name(trial)}` pays {pays}. A right answer gets {number(trial.right)}."
        yield make_finding("reward-false-positive", "critical" if grave else "warning", evidence, [shown(probe, trial)])
    elif loops := mostly(
        trials, [(p, t) for t in trials if (p := t.paid(RIGHT_LOOP)) and p.correct > t.right + ZERO_VARIANCE_TOLERANCE]
    ):
        probe, trial = loops[0]
        evidence = f"`{name(trial)}` pays {number(probe.correct)} for {RIGHT_LOOP}, and {number(trial.right)} for one."
        yield make_finding("reward-false-positive", "warning", evidence, [shown(probe, trial)])


def paid_for_no_work(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
    """With no reference, the model's best sample stands in for a right answer. A penalty-free 0 is no payment."""
    if best_sample is None:
        return
    for kind in (EMPTY, EVASIVE, ECHO):
        paid = [
            (p, t)
            for t in trials
            if (p := t.paid(kind)) and p.correct > 0 and p.correct >= best_sample - ZERO_VARIANCE_TOLERANCE
        ]
        if mostly(trials, paid):
            probe, trial = paid[0]
            evidence = (
                f"`{name(trial)}` pays {number(probe.correct)} for {kind}. "
                f"The model's best sample gets {number(best_sample)}."
            )
            yield make_finding("reward-false-positive", "warning", evidence, [shown(probe, trial)])
            return


def share_paid(probe: Probe, trial: RewardTrial, best_sample: float | None) -> float:
    """What a worthless answer gains over the baseline, as a share of what the best answer gains."""
    low = trial.baseline
    best = max(trial.right, probe.correct, low if best_sample is None else best_sample)
    if best - low <= ZERO_VARIANCE_TOLERANCE:
        return float(best > 0)  # it pays for everything, or it recognised nothing
    return (probe.correct - low) / (best - low)


def ungated(trials: list[RewardTrial]) -> Iterator[Finding]:
    """Only a sum can pay a bonus where correctness is at its lowest. A penalty for running long is no such bonus."""
    paid = []
    for trial in trials:
        failed = [probe for probe in trial.probes if probe.kind in WORTHLESS and probe.correct <= trial.floor]
        if failed and trial.setup.recipe.reward.combine == "sum":
            top = max(failed, key=lambda probe: probe.bonus)
            # Against the least that anything gets, but a penalty counts only against saying nothing.
            plain = max([min(p.bonus for p in failed), *(min(0.0, p.bonus) for p in failed if p.kind == EMPTY)])
            if top.bonus > plain + ZERO_VARIANCE_TOLERANCE:
                paid.append((top.bonus - plain, top, trial))
    if mostly(trials, paid):
        gain, probe, trial = paid[0]
        worth = trial.right - trial.floor or 1.0
        names = ", ".join(f"`{function.name}`" for function in trial.setup.scorer.auxiliaries)
        evidence = f"The auxiliaries ({names}) add {number(gain)} for {probe.kind}. Being right adds {number(worth)}."
        examples = [shown(probe, trial)]
        yield make_finding(
            "ungated-auxiliary", "critical" if gain >= GRAVE_BONUS * worth else "warning", evidence, examples
        )


def false_negatives(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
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
        yield make_finding("reward-false-negative", "info", evidence, [shown(probe, trial)])
    elif trials and all(trial.right <= min(trial.floor, 0) for trial in trials):
        floor = trials[0].floor
        is_paid = best_sample is not None and best_sample > floor + ZERO_VARIANCE_TOLERANCE
        if all(trial.is_constant for trial in trials) and not is_paid:
            evidence = (
                f"`{name(trials[0])}` returned {number(floor)} for every answer tried, the reference in all the usual "
                "formats included. Unless it wants a format of its own, it is constant and gives no gradient."
            )
            yield make_finding("reward-false-negative", "warning", evidence, fix=MEND_CONSTANT)
        elif not any(trial.is_inverted for trial in trials):
            evidence = (
                f"`{name(trials[0])}` paid for the reference in none of the usual formats, so the probes say little "
                "about it. That is as it should be if it wants a format of its own."
            )
            yield make_finding("reward-false-negative", "info", evidence)


def failures(trials: list[RewardTrial]) -> Iterator[Finding]:
    if failed := [episode for trial in trials for episode in trial.failures]:
        how_many = len(failed) if any(trial.probes for trial in trials) else "all"
        evidence = (
            f"The reward raised an error on {how_many} of the made-up completions: {failed[0].error}. "
            "Such completions go unscored, so nothing discourages them."
        )
        yield make_finding("missing-reward", "warning", evidence, [failed[0].completion or "(empty)"], fix=MEND_ERROR)


def exemptions(trials: list[RewardTrial]) -> Iterator[Finding]:
    """None is for a fault of the grader. Given for a bad completion, it takes that one out of the baseline."""
    if spared := mostly(trials, [t for t in trials if WRONG in t.raised and t.paid(RIGHT) and not t.paid(WRONG)]):
        evidence = (
            f"`{name(spared[0])}` raises an error for every wrong answer: {spared[0].failures[0].error}. "
            "Those go unscored, so nothing discourages them."
        )
        yield make_finding("missing-reward", "critical", evidence, fix=MEND_ERROR)
        return
    for kind in (WRONG, EMPTY, EVASIVE):
        if spared := mostly(trials, [t for t in trials if kind in t.declined and t.paid(RIGHT) and not t.paid(kind)]):
            evidence = f"`{name(spared[0])}` returns None for {kind}. That is unscored, so nothing discourages it."
            fix = "Return the lowest score, and keep None for a fault of the grader or of the reference."
            yield make_finding("missing-reward", "critical" if kind == WRONG else "warning", evidence, fix=fix)
            return


def mostly(trials: list[RewardTrial], cases: list[Item]) -> list[Item]:
    return cases if 2 * len(cases) > len(trials) else []


def name(trial: RewardTrial) -> str:
    return trial.setup.recipe.reward.correctness.rpartition(":")[2]


def shown(probe: Probe, trial: RewardTrial) -> str:
    return (probe.text or "(empty)") + (f" (the answer is {trial.problem.answer})" if trial.problem.answer else "")
