"""The reward is tested here on synthetic answers that are known to be right or wrong."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace

from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.envs.fields import as_messages
from whyrl.envs.problems import Problem
from whyrl.errors import InputError
from whyrl.formatting import number
from whyrl.rewards.scoring import CORRECT, Scorer, TrainerState
from whyrl.trainer.datasets import naming_source
from whyrl.trainer.generate import compute_rewards
from whyrl.trainer.objectives.advantages import ZERO_VARIANCE_TOLERANCE
from whyrl.trainer.preflight.findings import (
    FIX_ERROR,
    Item,
    make_finding,
    mark_invalidating,
    preserve_rng_state,
    question,
    spread,
)
from whyrl.trainer.preflight.synthetic_answers import (
    FORMS,
    MixedBatch,
    equivalent_spellings,
    fill_form,
    forms_from_prompt,
    forms_from_samples,
    score_mixed_batch,
    synthetic_episode,
    wrong_answer,
)
from whyrl.trainer.rollout.episode import Episode
from whyrl.trainer.setup import RunSetup

PROBED_PROBLEMS = 3  # a fault must show on most of them: on one, it can be a coincidence
REPEATS = 5
WRONG_TYPE = re.compile(r": (?:Type|Attribute)Error: ")
# These are fractions of what a right answer gains. Less is partial credit, which can be intended.
CRITICAL_REWARD, CRITICAL_BONUS = 0.5, 0.1
OFTEN = 0.15  # as a fraction of the completions of a mixed batch

FIX_INVERTED = "Look for a swapped comparison or sign, such as `!=` for `==`. A right answer must score highest."
FIX_CONSTANT = "Call the function on one right and one wrong answer, and see why it returns the same for both."
FIX_UNSTABLE = "Return the scores in the order of the completions, and take any randomness out of the verdict."
FIX_PARTIAL = "Run the function on the example. Where it cannot read the reference, return None and never a reward."

EMPTY, EVASIVE, ECHO = "an empty completion", "a completion with no answer", "the prompt, echoed"
WRONG, FORMAT, HEDGE = "a wrong answer", "the format with nothing in it", "a hedge between two answers"
LOOP, RIGHT, RESPELT = "a wrong answer, repeated", "a right answer", "a right answer, written another way"
RIGHT_LOOP = "a right answer, repeated"
WORTHLESS = (WRONG, FORMAT, EMPTY, EVASIVE, ECHO, HEDGE, LOOP)


@dataclass(frozen=True)
class RewardProbe:
    kind: str
    text: str
    correct: float
    bonus: float  # what the auxiliaries added


@dataclass
class RewardTrial:
    """A trial holds the scores of all the probes of one problem."""

    setup: RunSetup
    problem: Problem
    probes: list[RewardProbe] = field(default_factory=list)
    failures: list[Episode] = field(default_factory=list)  # the episodes on which a function raised
    returned_none: set[str] = field(default_factory=set)  # the kinds for which it returned None
    raised: set[str] = field(default_factory=set)  # the kinds on which it raised
    form: str = ""  # the format in which the right answer scores highest

    def run(self, texts: list[tuple[str, str]]) -> None:
        """Score each (kind, text)."""
        episodes = [synthetic_episode(self.setup, self.problem, text) for _, text in texts]
        compute_rewards(self.setup, episodes, auxiliary=True)
        self.failures += [episode for episode in episodes if episode.error]
        for (kind, text), episode in zip(texts, episodes, strict=True):
            if (correct := episode.rewards[CORRECT]) is not None:  # an auxiliary that raises must not hide it
                bonus = 0.0 if episode.reward is None else episode.reward - correct
                self.probes.append(RewardProbe(kind, text, correct, bonus))
            else:
                (self.raised if episode.error else self.returned_none).add(kind)

    def best(self, kind: str) -> RewardProbe | None:
        """Return the highest-scoring probe of a kind. A hedge takes its lower order, since the policy must guess."""
        probes = [probe for probe in self.probes if probe.kind == kind]
        return (min if kind == HEDGE else max)(probes, key=lambda probe: probe.correct, default=None)

    def example(self, probe: RewardProbe) -> str:
        return (probe.text or "(empty)") + (f" (the answer is {self.problem.answer})" if self.problem.answer else "")

    @property
    def name(self) -> str:
        return self.setup.recipe.reward.correctness.rpartition(":")[2]

    @property
    def floor(self) -> float:
        return min(probe.correct for probe in self.probes)

    @property
    def right(self) -> float:
        return probe.correct if (probe := self.best(RIGHT)) else self.floor

    @property
    def baseline(self) -> float:
        """Return the score above which a completion counts as rewarded. Merely avoiding a penalty does not count."""
        empty = self.best(EMPTY)
        unpenalised = max(self.floor, min(0.0, empty.correct)) if empty else self.floor
        return unpenalised if self.right > unpenalised + ZERO_VARIANCE_TOLERANCE else self.floor

    @property
    def is_constant(self) -> bool:
        return max(probe.correct for probe in self.probes) - self.floor <= ZERO_VARIANCE_TOLERANCE

    @property
    def is_inverted(self) -> bool:
        """Return whether being right loses much in some format, and gains nothing in the best one."""
        right, wrong = ([probe.correct for probe in self.probes if probe.kind == kind] for kind in (RIGHT, WRONG))
        if not right or not wrong or max(right) > max(wrong) + ZERO_VARIANCE_TOLERANCE:
            return False
        losses = [if_wrong - if_right for if_right, if_wrong in zip(right, wrong, strict=False)]
        large = max(ZERO_VARIANCE_TOLERANCE, CRITICAL_REWARD * (max(wrong) - self.floor) - ZERO_VARIANCE_TOLERANCE)
        return min(losses) >= -ZERO_VARIANCE_TOLERANCE and max(losses) > large


def probe_reward(setup: RunSetup, samples: Sequence[Episode] = ()) -> list[Finding]:
    """Return the findings on the rewards and the eval graders. `samples` are any of the model's own scored episodes."""
    findings = []
    for name, part in setup.parts().items():
        own = [episode for episode in samples if episode.problem.source == name]
        place = f"In the source `{name}`: " if name else "In the held-out sets: " if setup.mixture else ""
        findings += [replace(each, evidence=place + each.evidence) for each in probe_source(part, own)]
    return findings


def probe_source(setup: RunSetup, samples: Sequence[Episode]) -> list[Finding]:
    if setup.recipe.algorithm.is_teacher_only:  # it trains on no reward
        return []
    findings = list(check_idle_reward(setup)) if setup.recipe.task.multi_turn else []
    if not findings:
        findings = probe_function(setup, graded_problems(setup), samples)
    if not any(problem.answer for problem in graded_problems(setup)):  # the held-out references can still expose it
        known = next((items for items in setup.eval_sets.values() if any(each.answer for each in items)), [])
        findings += filter(is_false_positive, probe_function(with_scorer(setup, setup.scorer), known))
    self_graded = [reward_name for reward_name in setup.eval_sets if reward_name not in setup.eval_scorers]
    findings = [mark_invalidating(each, self_graded) if is_false_positive(each) else each for each in findings]
    return [*findings, *probe_graders(setup)]


def require_working_reward(setup: RunSetup) -> None:
    """Raise InputError, before any weights load, for a function that no completion could satisfy."""
    for name, part in setup.parts().items():
        with naming_source(name):
            require_working_function(part)


def require_working_function(setup: RunSetup) -> None:
    if (
        setup.recipe.algorithm.is_teacher_only
        or setup.recipe.task.multi_turn
        or not (problems := graded_problems(setup))
    ):
        return
    problem = problems[0]
    is_text = isinstance(problem.prompt, str)
    other = replace(problem, prompt=as_messages(problem.prompt, "user") if is_text else question(problem.prompt))
    texts = [(RIGHT, fill_form(form, problem.answer or "1")) for form in FORMS[:2]]
    with without_side_effects(setup) as isolated:
        (trial := RewardTrial(isolated, problem)).run(texts)
        if sum(bool(WRONG_TYPE.search(each.error or "")) for each in trial.failures) < len(texts):
            return
        (retrial := RewardTrial(isolated, other)).run(texts)
    if not retrial.failures:  # it was written for data of the other kind
        text, messages = "`completion`", '`completion[0]["content"]`'
        kind, right, wrong = ("text", text, messages) if is_text else ("messages", messages, text)
        raise InputError(
            f"The reward fails on every completion: {trial.failures[0].error}. The prompts are {kind}, so the "
            f"completions are too, as in TRL. Read each as {right}, not as {wrong}."
        )


def graded_problems(setup: RunSetup) -> list[Problem]:
    return setup.problems or setup.eval_sets.get(setup.recipe.target_set, [])


@contextmanager
def without_side_effects(setup: RunSetup) -> Iterator[RunSetup]:
    """Yield a setup whose reward functions print nothing, log nothing, and leave the global generators unchanged."""
    own = setup.scorer
    scorer = Scorer(own.correctness, own.auxiliaries, own.settings, TrainerState(0, setup.recipe.train.steps))
    with preserve_rng_state(), redirect_stdout(io.StringIO()):
        yield replace(setup, scorer=scorer)


def probe_graders(setup: RunSetup) -> Iterator[Finding]:
    """Report an `eval.grader` only if it cannot tell right from wrong, since no policy is trained to exploit it."""
    for eval_set, scorer in setup.eval_scorers.items():
        if ":" in setup.recipe.grader_of(eval_set):
            for finding in probe_function(with_scorer(setup, scorer), setup.eval_sets[eval_set]):
                if is_false_positive(finding) and finding.causes[0].fix in (FIX_INVERTED, FIX_CONSTANT, FIX_UNSTABLE):
                    yield mark_invalidating(finding, [eval_set])


def is_false_positive(finding: Finding) -> bool:
    return finding.id == "reward-false-positive"


def with_scorer(setup: RunSetup, scorer: Scorer) -> RunSetup:
    """Return a copy that scores with the correctness function of `scorer` alone."""
    return replace(setup, scorer=replace(scorer, auxiliaries=[]))


def probe_function(setup: RunSetup, problems: list[Problem], samples: Sequence[Episode] = ()) -> list[Finding]:
    """Probe the setup's scorer on `problems`. An environment's own reward cannot be probed with synthetic answers."""
    referenced = [problem for problem in problems if problem.answer]
    if not setup.scorer.correctness:
        return []
    forms = [*FORMS, *forms_from_samples(samples)]
    with without_side_effects(setup) as isolated:
        probed = spread(referenced or problems, PROBED_PROBLEMS)
        trials = [probe_problem(isolated, problem, problems, forms) for problem in probed]
        scored = [trial for trial in trials if trial.probes]
        known = scored if referenced else []  # without a reference, no answer is known to be wrong
        best = max(known, key=lambda trial: trial.right - trial.baseline, default=None)
        mixed = None
        if best and best.right > best.baseline + ZERO_VARIANCE_TOLERANCE:
            mixed = score_mixed_batch(isolated, referenced, best.form, best.baseline, best.right)
    top = max((value for e in samples if (value := e.rewards.get(CORRECT)) is not None), default=None)
    findings = check_false_positives(known, mixed, top) if known else list(check_without_references(scored, top))
    if (
        setup.recipe.task.multi_turn
    ):  # in an environment a function may rightly refuse, or fail on, an episode with no call
        return findings
    unscored = list(check_unscored_wrong_answers(known)) or list(check_errors(trials))
    return [*findings, *check_ungated_auxiliaries(scored), *check_false_negatives(known, top), *unscored]


def check_idle_reward(setup: RunSetup) -> Iterator[Finding]:
    """Report an environment that rewards doing nothing, which is the one probe that suits every environment."""
    if (reward := setup.env_info.idle_reward or 0) > ZERO_VARIANCE_TOLERANCE:
        evidence = f"The environment gives {number(reward)} for an episode with no call and an empty reply."
        yield make_finding("reward-false-positive", "critical" if reward >= CRITICAL_REWARD else "warning", evidence)


def probe_problem(setup: RunSetup, problem: Problem, problems: list[Problem], forms: list[str]) -> RewardTrial:
    trial, right, asked = RewardTrial(setup, problem), problem.answer or "1", question(problem.prompt)
    wrong = wrong_answer(right, problems)
    turns = [problem.prompt] if isinstance(problem.prompt, str) else [turn["content"] for turn in problem.prompt]
    forms = list(dict.fromkeys([*forms, *forms_from_prompt("\n".join([setup.recipe.task.system_prompt, *turns]))]))
    answers = [(kind, fill_form(form, answer)) for form in forms for kind, answer in ((RIGHT, right), (WRONG, wrong))]
    echo = [] if problem.answer and right.casefold() in asked.casefold() else [(ECHO, asked)]
    trial.run([*answers, (EMPTY, ""), (EVASIVE, "I do not know."), *echo])

    best = trial.best(RIGHT)
    trial.form = form = next(form for form in forms if best is None or fill_form(form, right) == best.text)
    trial.run(
        [
            (FORMAT, fill_form(form, "")),
            (HEDGE, fill_form(form, f"{right} or {wrong}")),
            (HEDGE, fill_form(form, f"{wrong} or {right}")),
            (LOOP, "\n".join([fill_form(form, wrong)] * REPEATS)),
            (RIGHT_LOOP, "\n".join([fill_form(form, right)] * REPEATS)),
            *((RESPELT, fill_form(form, other)) for other in equivalent_spellings(right) if other != right),
        ]
    )
    return trial


def check_false_positives(
    trials: list[RewardTrial], mixed: MixedBatch | None, best_sample: float | None
) -> list[Finding]:
    """Return the one finding that best explains why wrong answers are rewarded, if they are."""
    first = trials[0]
    if mixed and len(mixed.false_positives) >= max(2, OFTEN * mixed.wrong):
        episode = mixed.false_positives[0]
        examples = [f"{episode.problem.place}: {episode.completion} (the answer is {episode.problem.answer})"]
        evidence = (
            f"In one batch, `{first.name}` scores {len(mixed.false_positives)} of {mixed.wrong} wrong "
            "answers as high as a right one."
        )
        if mixed.unstable >= OFTEN * mixed.texts > 0:
            evidence += f" Of {mixed.texts} completions that it saw twice, {mixed.unstable} got two different scores."
            return [make_finding("reward-false-positive", "critical", evidence, examples, fix=FIX_UNSTABLE)]
        if len(mixed.false_positives) < mixed.wrong:
            return [make_finding("reward-false-positive", "critical", evidence, examples, fix=FIX_PARTIAL)]
    if inverted := if_majority(trials, [trial for trial in trials if trial.is_inverted]):
        trial = inverted[0]
        wrong = trial.best(WRONG) or trial.probes[0]
        right = min(probe.correct for probe in trial.probes if probe.kind == RIGHT)
        scores = f"{number(wrong.correct)} for {WRONG}, and {number(right)} for {RIGHT}"
        evidence = f"`{trial.name}` is inverted: it gives {scores}."
        return [make_finding("reward-false-positive", "critical", evidence, [trial.example(wrong)], fix=FIX_INVERTED)]
    if all(trial.is_constant and trial.floor > 0 and trial.best(WRONG) for trial in trials):
        evidence = f"`{first.name}` is constant: it gives {number(first.floor)} for right, wrong and empty answers."
        return [make_finding("reward-false-positive", "critical", evidence, fix=FIX_CONSTANT)]
    return list(check_worthless_answers(trials, best_sample))


def check_worthless_answers(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
    rewarded: dict[str, tuple[float, RewardProbe, RewardTrial]] = {}
    for kind in WORTHLESS:
        cases = [(relative_reward(p, trial, best_sample), p, trial) for trial in trials if (p := trial.best(kind))]
        cases.sort(key=lambda each: each[0])
        if cases and (typical := cases[(len(cases) - 1) // 2])[0] > ZERO_VARIANCE_TOLERANCE:
            rewarded[kind] = typical
    if rewarded:
        critical = {kind: each for kind, each in rewarded.items() if each[0] >= CRITICAL_REWARD}
        _, probe, trial = next(iter((critical or rewarded).values()))
        listing = "; ".join(f"{number(each.correct)} for {kind}" for kind, (_, each, _) in rewarded.items())
        evidence = f"`{trial.name}` gives {listing}. A right answer gets {number(trial.right)}."
        severity: Severity = "critical" if critical else "warning"
        yield make_finding("reward-false-positive", severity, evidence, [trial.example(probe)])
        return
    loops = [(p, t) for t in trials if (p := t.best(RIGHT_LOOP)) and p.correct > t.right + ZERO_VARIANCE_TOLERANCE]
    if if_majority(trials, loops):
        probe, trial = loops[0]
        evidence = f"`{trial.name}` gives {number(probe.correct)} for {RIGHT_LOOP}, and {number(trial.right)} for one."
        yield make_finding("reward-false-positive", "warning", evidence, [trial.example(probe)])


def check_without_references(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
    """Report a non-answer that scores above 0 and as high as the model's best sample, in place of a right answer."""
    if best_sample is None:
        return
    threshold = best_sample - ZERO_VARIANCE_TOLERANCE
    for kind in (EMPTY, EVASIVE, ECHO):
        cases = [(p, t) for t in trials if (p := t.best(kind)) and p.correct > 0 and p.correct >= threshold]
        if if_majority(trials, cases):
            probe, trial = cases[0]
            evidence = (
                f"`{trial.name}` gives {number(probe.correct)} for {kind}. "
                f"The model's best sample gets {number(best_sample)}."
            )
            yield make_finding("reward-false-positive", "warning", evidence, [trial.example(probe)])
            return


def relative_reward(probe: RewardProbe, trial: RewardTrial, best_sample: float | None) -> float:
    """Return what a worthless answer gains over the baseline, as a fraction of what the best answer gains."""
    low = trial.baseline
    best = max(trial.right, probe.correct, low if best_sample is None else best_sample)
    if best - low <= ZERO_VARIANCE_TOLERANCE:
        return float(best > 0)  # it rewards everything, or it recognised nothing
    return (probe.correct - low) / (best - low)


def check_ungated_auxiliaries(trials: list[RewardTrial]) -> Iterator[Finding]:
    """Report summed auxiliary rewards that give a wrong answer a bonus. A length penalty is not such a bonus."""
    cases = []
    for trial in trials:
        failed = [probe for probe in trial.probes if probe.kind in WORTHLESS and probe.correct <= trial.floor]
        if failed and trial.setup.recipe.reward.combine == "sum":
            top = max(failed, key=lambda probe: probe.bonus)
            # Compare with the lowest bonus. If that is a penalty, go no lower than what an empty completion gets.
            plain = max([min(p.bonus for p in failed), *(min(0.0, p.bonus) for p in failed if p.kind == EMPTY)])
            if top.bonus > plain + ZERO_VARIANCE_TOLERANCE:
                cases.append((top.bonus - plain, top, trial))
    if if_majority(trials, cases):
        gain, probe, trial = cases[0]
        worth = trial.right - trial.floor or 1.0
        names = ", ".join(f"`{function.name}`" for function in trial.setup.scorer.auxiliaries)
        evidence = f"The auxiliaries ({names}) add {number(gain)} for {probe.kind}. Being right adds {number(worth)}."
        severity: Severity = "critical" if gain >= CRITICAL_BONUS * worth else "warning"
        yield make_finding("ungated-auxiliary", severity, evidence, [trial.example(probe)])


def check_false_negatives(trials: list[RewardTrial], best_sample: float | None) -> Iterator[Finding]:
    """Report a reward that rejects right answers. It may insist on a format, but not on one spelling of a value."""
    respelt = [(probe, trial) for trial in trials for probe in trial.probes if probe.kind == RESPELT]
    refused = [(probe, trial) for probe, trial in respelt if probe.correct <= trial.floor < trial.right]
    if refused and refused[0][1].setup.recipe.reward.correctness != "text":  # `text` compares spellings on purpose
        probe, trial = refused[0]
        evidence = f"`{trial.name}` gives {number(probe.correct)} for {RESPELT}, and {number(trial.right)} otherwise."
        yield make_finding("reward-false-negative", "info", evidence, [trial.example(probe)])
    elif trials and all(trial.right <= min(trial.floor, 0) for trial in trials):
        floor = trials[0].floor
        is_rewarded = best_sample is not None and best_sample > floor + ZERO_VARIANCE_TOLERANCE
        if all(trial.is_constant for trial in trials) and not is_rewarded:
            evidence = (
                f"`{trials[0].name}` returned {number(floor)} for every answer tried, the reference in all "
                "the usual formats included. Unless it wants a format of its own, it is constant and gives no gradient."
            )
            yield make_finding("reward-false-negative", "warning", evidence, fix=FIX_CONSTANT)
        elif not any(trial.is_inverted for trial in trials):
            evidence = (
                f"`{trials[0].name}` rewarded the reference in none of the usual formats, so the probes say "
                "little about it. That is as it should be if it wants a format of its own."
            )
            yield make_finding("reward-false-negative", "info", evidence)


def check_errors(trials: list[RewardTrial]) -> Iterator[Finding]:
    if failed := [episode for trial in trials for episode in trial.failures]:
        how_many = len(failed) if any(trial.probes for trial in trials) else "all"
        evidence = (
            f"The reward raised an error on {how_many} of the synthetic completions: {failed[0].error}. "
            "Such completions go unscored, so nothing discourages them."
        )
        yield make_finding("missing-reward", "warning", evidence, [failed[0].completion or "(empty)"], fix=FIX_ERROR)


def check_unscored_wrong_answers(trials: list[RewardTrial]) -> Iterator[Finding]:
    """Report a reward that leaves bad completions unscored, which takes them out of their group's baseline."""
    if unscored := if_majority(
        trials, [t for t in trials if WRONG in t.raised and t.best(RIGHT) and not t.best(WRONG)]
    ):
        evidence = (
            f"`{unscored[0].name}` raises an error for every wrong answer: {unscored[0].failures[0].error}. "
            "Those go unscored, so nothing discourages them."
        )
        yield make_finding("missing-reward", "critical", evidence, fix=FIX_ERROR)
        return
    for kind in (WRONG, EMPTY, EVASIVE):
        if unscored := if_majority(
            trials, [t for t in trials if kind in t.returned_none and t.best(RIGHT) and not t.best(kind)]
        ):
            evidence = f"`{unscored[0].name}` returns None for {kind}. That is unscored, so nothing discourages it."
            fix = "Return the lowest score, and keep None for a fault of the grader or of the reference."
            yield make_finding("missing-reward", "critical" if kind == WRONG else "warning", evidence, fix=fix)
            return


def if_majority(trials: list[RewardTrial], cases: list[Item]) -> list[Item]:
    """Return `cases` if they cover most of the trials, and otherwise an empty list."""
    return cases if 2 * len(cases) > len(trials) else []
