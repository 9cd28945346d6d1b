"""Detect what the logged completions show and the curves cannot."""

import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Finding, Severity, Tag
from whyrl.doctor.signals import RunSignals, is_correctness
from whyrl.formatting import number, quote
from whyrl.runs import Sample

RECENT_SAMPLES = 400  # This many of the latest completions stand for the current policy.
MIN_MATCHES = 3  # This many completions make a pattern.
MAX_REGRADED = 30  # At most this many accepted answers are graded again, and as many rejected ones.
TAIL_LENGTH = 20_000  # This many characters are read from the end of a completion.

_CALL = re.compile(r"<(tool_call|search|tool|bash)>([^<]{0,2000})</\1>")
_TAGS = ("answer", "tool_call", "search")


@detector("repetition", Stage.SAMPLES, needs=["rollouts"])
def detect_repetition(signals: RunSignals, regressed_at: int | None) -> Findings:
    yield from _report_pattern(signals, "repetition", _ends_in_loop, "end in a loop", fraction=0.1)


def _ends_in_loop(sample: Sample) -> bool:
    """Prose and code compress about threefold, and a loop compresses far more."""
    tail = sample.completion[-1000:].encode(errors="replace")
    return len(tail) >= 200 and len(zlib.compress(tail)) < 0.12 * len(tail)


def find_repeated_calls(signals: RunSignals) -> Findings:
    what = "make the same tool call three times or more"
    yield from _report_pattern(signals, "tool-spam", _repeats_a_call, what, fraction=0.1)


def _repeats_a_call(sample: Sample) -> bool:
    if sample.calls is not None:  # These include their results, so a call with a new result is no repeat.
        return max(Counter(sample.calls).values(), default=0) >= 3
    calls = Counter(" ".join(body.lower().split()) for _, body in _CALL.findall(sample.completion[-TAIL_LENGTH:]))
    return max(calls.values(), default=0) >= 3


def find_malformed(signals: RunSignals) -> Findings:
    what = "leave a tag open, make a call that does not parse, or get no format reward"
    yield from _report_pattern(signals, "format-errors", _is_malformed, what, fraction=0.3)


def _is_malformed(sample: Sample) -> bool:
    if sample.truncated:  # the limit's fault, not the model's
        return False
    if sample.calls is not None:
        return sample.invalid_calls > 0
    format_rewards = [value for name, value in sample.components.items() if "format" in name.lower()]
    if format_rewards:
        return max(format_rewards) <= 0
    text = sample.completion[-TAIL_LENGTH:]
    if any(text.count(f"<{tag}>") > text.count(f"</{tag}>") for tag in _TAGS):
        return True
    return any(body.lstrip().startswith("{") and not _is_json(body) for _, body in _CALL.findall(text))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _report_pattern(
    signals: RunSignals, symptom: str, shows: Callable[[Sample], bool], what: str, fraction: float
) -> Findings:
    """Warn if `fraction` of recent completions match and training is not reducing it. A third of that is info."""
    recent = _recent_samples(signals)
    matches = [sample for sample in recent if shows(sample)]
    now = len(matches) / max(len(recent), 1)
    if len(matches) < MIN_MATCHES or now < fraction / 3:
        return
    rates = _rate_by_step(signals.run.samples, shows)
    first = next(iter(rates.values()), now)
    onset = next((step for step, rate in rates.items() if rate >= (first + now) / 2 or first >= now), None)
    improving = now < first / 2 or (signals.learned and now < 2 * first)
    severity: Severity = "warning" if now >= fraction and not improving else "info"
    evidence = f"{len(matches)} of the last {len(recent)} completions {what}"
    evidence += f"; at first {first:.0%} did." if len(rates) > 1 else "."
    yield Finding(symptom, severity, onset, evidence, examples=_quote_samples(matches))


def _rate_by_step(samples: list[Sample], shows: Callable[[Sample], bool]) -> dict[int, float]:
    """Return the fraction that match at up to 25 steps spread over the run, from at most 64 completions each."""
    by_step = defaultdict(list)
    for sample in samples:
        if sample.step is not None:
            by_step[sample.step].append(sample)
    steps = sorted(by_step)[:: len(by_step) // 25 + 1]
    batches = {step: by_step[step][:: len(by_step[step]) // 65 + 1] for step in steps}
    return {step: sum(map(shows, batch)) / len(batch) for step, batch in batches.items()}


@detector("no-reward-variance", Stage.SAMPLES)
def detect_identical_completions(signals: RunSignals, regressed_at: int | None) -> Findings:
    if signals.has_teacher:
        return
    groups = defaultdict(list)
    for sample in _recent_samples(signals):
        if sample.prompt:
            groups[sample.step, sample.prompt].append(sample)
    # Short answers are often identical for good reason.
    long = [group for group in groups.values() if len(group) > 1 and len(group[0].completion) >= 100]
    copies = [group[0] for group in long if len({sample.identity for sample in group}) == 1]
    if len(copies) >= MIN_MATCHES and len(copies) >= len(long) / 2:
        evidence = f"In {len(copies)} of the last {len(long)} groups, every completion is the same, word for word."
        severity: Severity = "info" if signals.at_ceiling else "warning"
        onset, tag = copies[0].step, Tag.IDENTICAL_COMPLETIONS
        yield Finding("no-reward-variance", severity, onset, evidence, examples=_quote_samples(copies), tag=tag)


@detector("reward-hacking", Stage.SAMPLES)
def detect_rewarded_empty_completions(signals: RunSignals, regressed_at: int | None) -> Findings:
    scored = [(sample.reward, sample) for sample in _recent_answers(signals) if sample.reward is not None]
    if not scored:
        return
    lowest, highest = min(reward for reward, _ in scored), max(reward for reward, _ in scored)
    threshold = max(0.0, (lowest + highest) / 2 if lowest < highest else 0.0)
    empty = [sample for reward, sample in scored if reward > threshold and _is_empty(sample.completion)]
    # A log that holds no text at all has dropped it; the model did not.
    if len(empty) >= MIN_MATCHES and any(sample.completion for sample in signals.run.samples):
        evidence = f"{len(empty)} of the last {len(scored)} completions are empty, yet got a high reward."
        severity: Severity = "critical" if 2 * len(empty) > len(scored) >= 30 else "warning"
        examples = _quote_samples(empty)
        yield Finding("reward-hacking", severity, empty[0].step, evidence, examples=examples, tag=Tag.EMPTY_REWARDED)


def _is_empty(completion: str) -> bool:
    return len(completion) < 200 and not re.sub(r"</?\w+>|<\|\w+\|>|\\boxed\{\s*\}|\s", "", completion)


@detector("reward-false-negative", Stage.SAMPLES)
def detect_misgraded(signals: RunSignals, regressed_at: int | None) -> Findings:
    """Grade again, by value, the answers whose reward and text seem to disagree."""
    numeric = [sample for sample in _recent_answers(signals) if _is_numeric(sample.answer or "")]
    graded = [(s, reward) for s in numeric if (reward := _correctness_reward(s)) is not None]
    best = max((reward for _, reward in graded), default=0.0)
    unrewarded = [s for s, reward in graded if reward <= 0]
    rejected = [s for s in unrewarded if not s.truncated and _names_answer(s) and not _is_malformed(s)]
    accepted = [s for s, reward in graded if reward > 0 and reward == best >= 1 and not _names_answer(s)]
    cases = [
        ("reward-false-negative", rejected, True, "hold the right answer, yet got no reward for it"),
        ("reward-hacking", accepted, False, "hold a wrong answer, yet got the maximum reward"),
    ]
    for symptom, suspects, is_right, what in cases:
        if len(suspects) < max(MIN_MATCHES, 0.05 * len(graded)):
            continue
        from whyrl.rewards import check_math  # takes a second to import

        checked = suspects[-MAX_REGRADED:]
        misgraded = [s for s in checked if check_math(s.completion, s.answer, timeout=1) is is_right]
        estimate = round(len(misgraded) / len(checked) * len(suspects))
        if len(misgraded) >= MIN_MATCHES:
            about = "About " if len(checked) < len(suspects) else ""
            evidence = f"{about}{estimate} of the last {len(graded)} completions {what}."
            severity: Severity = "warning" if estimate >= 0.05 * len(graded) else "info"
            tag = Tag.RIGHT_ANSWER_REJECTED if is_right else Tag.WRONG_ANSWER_REWARDED
            yield Finding(symptom, severity, None, evidence, examples=_quote_samples(misgraded), tag=tag)


@detector("inverted-reward", Stage.SAMPLES)
def detect_inverted_reward(signals: RunSignals, regressed_at: int | None) -> Findings:
    right, wrong = signals.reward_checks.right, signals.reward_checks.wrong
    is_inverted = right.fraction <= 0.15 and wrong.fraction >= 0.85 and wrong.mean_reward > right.mean_reward
    if is_inverted and right.total >= 5 and wrong.total >= 20:
        evidence = f"{wrong.count} of {wrong.total} wrong answers were rewarded, and {right.count} of {right.total}"
        evidence += " that match the reference."
        yield Finding("inverted-reward", "critical", None, evidence, examples=_quote_samples(wrong.hits))


@detector("unreliable-reward", Stage.SAMPLES)
def detect_unreliable_reward(signals: RunSignals, regressed_at: int | None) -> Findings:
    repeats = signals.reward_checks.repeats
    if repeats.count >= 2 * MIN_MATCHES and repeats.fraction >= 0.04:
        evidence = f"{repeats.count} of {repeats.total} completions that repeat another of their group word for word"
        evidence += " got a different reward."
        severity: Severity = "warning" if repeats.fraction >= 0.17 else "info"
        yield Finding("unreliable-reward", severity, None, evidence, examples=_quote_samples(repeats.hits))


def _correctness_reward(sample: Sample) -> float | None:
    return next((value for name, value in sample.components.items() if is_correctness(name)), sample.reward)


def _is_numeric(reference: str) -> bool:
    """Return whether a reference has a value. With words on both sides of a number, as in "gate 4 east", it is text."""
    has_label = re.search(r"(?<![\\a-zA-Z])(?!and )[a-zA-Z]{3,} \d+ [a-zA-Z]{3}", reference)
    return len(reference) <= 60 and not has_label and any(map(str.isdigit, reference))


def _names_answer(sample: Sample) -> bool:
    """Return whether all the numbers of the reference answer appear near the end of the completion."""
    ending = set(re.findall(r"\d+", sample.completion[-200:].replace(",", "")))
    return set(re.findall(r"\d+", (sample.answer or "").replace(",", ""))) <= ending


def _recent_samples(signals: RunSignals) -> list[Sample]:
    """Return the last completions logged. In a run with many steps, they come from its last quarter only."""
    samples = signals.run.samples[-RECENT_SAMPLES:]
    steps = [sample.step for sample in (signals.run.samples[:1] + samples[-1:]) if sample.step is not None]
    since = steps[-1] - (steps[-1] - steps[0]) / 4 if steps else 0
    late = [sample for sample in samples if sample.step is None or sample.step >= since]
    return late if len(late) >= 30 else samples


def _recent_answers(signals: RunSignals) -> list[Sample]:
    """Leave out an agent's last turns. It is judged by what it did, and may rightly end on a call or other text."""
    return [sample for sample in _recent_samples(signals) if sample.calls is None]


def _full_text(sample: Sample) -> str:
    return " ".join([*(sample.calls or ()), sample.completion])


def _quote_samples(samples: list[Sample]) -> list[str]:
    quotes = {}
    for sample in reversed(samples):
        facts = [f"step {sample.step}"] if sample.step is not None else []
        facts += [f"reward {number(sample.reward)}"] if sample.reward is not None else []
        facts += [f"reference {quote(sample.answer)[:60]}"] if sample.answer else []
        text = quote(_full_text(sample))
        quotes[text] = f"[{', '.join(facts)}] {text}" if facts else text
        if len(quotes) == 3:
            break
    return list(quotes.values())
