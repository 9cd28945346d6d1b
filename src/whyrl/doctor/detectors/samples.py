"""What the logged completions show and the curves cannot."""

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

RECENT = 400  # completions that stand for the policy as it is now
FEWEST = 3  # offenders that make a pattern
GRADED = 30  # the most answers that are graded again, in each direction
LONGEST = 20_000  # characters read from the end of a completion

_CALL = re.compile(r"<(tool_call|search|tool|bash)>([^<]{0,2000})</\1>")
_TAGS = ("answer", "tool_call", "search")


@detector("repetition", Stage.SAMPLES, needs=["rollouts"])
def repetition(chart: RunSignals, harm: int | None) -> Findings:
    yield from _pattern(chart, "repetition", _loops, "end in a loop", share=0.1)


def _loops(sample: Sample) -> bool:
    """Prose and code compress about threefold; a loop, by far more."""
    tail = sample.completion[-1000:].encode(errors="replace")
    return len(tail) >= 200 and len(zlib.compress(tail)) < 0.12 * len(tail)


def tool_spam(chart: RunSignals) -> Findings:
    yield from _pattern(chart, "tool-spam", _repeats_a_call, "make the same tool call three times or more", share=0.1)


def _repeats_a_call(sample: Sample) -> bool:
    if sample.calls is not None:  # with their results: a call that gets a new answer is no repeat
        return max(Counter(sample.calls).values(), default=0) >= 3
    calls = Counter(" ".join(body.lower().split()) for _, body in _CALL.findall(sample.completion[-LONGEST:]))
    return max(calls.values(), default=0) >= 3


def format_errors(chart: RunSignals) -> Findings:
    what = "leave a tag open, make a call that does not parse, or earn no format reward"
    yield from _pattern(chart, "format-errors", _malformed, what, share=0.3)


def _malformed(sample: Sample) -> bool:
    if sample.truncated:  # the limit's fault, not the model's
        return False
    if sample.calls is not None:
        return sample.invalid_calls > 0
    marks = [value for name, value in sample.components.items() if "format" in name.lower()]
    if marks:
        return max(marks) <= 0
    text = sample.completion[-LONGEST:]
    if any(text.count(f"<{tag}>") > text.count(f"</{tag}>") for tag in _TAGS):
        return True
    return any(body.lstrip().startswith("{") and not _is_json(body) for _, body in _CALL.findall(text))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _pattern(chart: RunSignals, symptom: str, shows: Callable[[Sample], bool], what: str, share: float) -> Findings:
    """A warning if `share` of recent completions show it and training is not curing it; a note at a third of that."""
    recent = _recent(chart)
    offenders = [sample for sample in recent if shows(sample)]
    now = len(offenders) / max(len(recent), 1)
    if len(offenders) < FEWEST or now < share / 3:
        return
    rates = _rate_by_step(chart.run.samples, shows)
    first = next(iter(rates.values()), now)
    onset = next((step for step, rate in rates.items() if rate >= (first + now) / 2 or first >= now), None)
    cured = now < first / 2 or (chart.learned and now < 2 * first)
    severity: Severity = "warning" if now >= share and not cured else "info"
    evidence = f"{len(offenders)} of the last {len(recent)} completions {what}"
    evidence += f"; at first {first:.0%} did." if len(rates) > 1 else "."
    yield Finding(symptom, severity, onset, evidence, examples=_quotes(offenders))


def _rate_by_step(samples: list[Sample], shows: Callable[[Sample], bool]) -> dict[int, float]:
    """At 25 steps or fewer, spread over the run, from at most 64 completions each."""
    by_step = defaultdict(list)
    for sample in samples:
        if sample.step is not None:
            by_step[sample.step].append(sample)
    steps = sorted(by_step)[:: len(by_step) // 25 + 1]
    batches = {step: by_step[step][:: len(by_step[step]) // 65 + 1] for step in steps}
    return {step: sum(map(shows, batch)) / len(batch) for step, batch in batches.items()}


@detector("no-reward-variance", Stage.SAMPLES)
def duplicates(chart: RunSignals, harm: int | None) -> Findings:
    if chart.distils:
        return
    groups = defaultdict(list)
    for sample in _recent(chart):
        if sample.prompt:
            groups[sample.step, sample.prompt].append(sample)
    # Short answers coincide by right.
    long = [group for group in groups.values() if len(group) > 1 and len(group[0].completion) >= 100]
    copies = [group[0] for group in long if len(set(map(_whole, group))) == 1]
    if len(copies) >= FEWEST and len(copies) >= len(long) / 2:
        evidence = f"In {len(copies)} of the last {len(long)} groups, every completion is the same, word for word."
        severity: Severity = "info" if chart.at_ceiling else "warning"
        onset, tag = copies[0].step, Tag.IDENTICAL_COMPLETIONS
        yield Finding("no-reward-variance", severity, onset, evidence, examples=_quotes(copies), tag=tag)


@detector("reward-hacking", Stage.SAMPLES)
def empty_completions_rewarded(chart: RunSignals, harm: int | None) -> Findings:
    scored = [(sample.reward, sample) for sample in _answers(chart) if sample.reward is not None]
    if not scored:
        return
    lowest, highest = min(reward for reward, _ in scored), max(reward for reward, _ in scored)
    bar = max(0.0, (lowest + highest) / 2 if lowest < highest else 0.0)
    empty = [sample for reward, sample in scored if reward > bar and _says_nothing(sample.completion)]
    # A log that holds no text at all has dropped it; the model did not.
    if len(empty) >= FEWEST and any(sample.completion for sample in chart.run.samples):
        evidence = f"{len(empty)} of the last {len(scored)} completions are empty, yet were well paid."
        severity: Severity = "critical" if 2 * len(empty) > len(scored) >= 30 else "warning"
        yield Finding(
            "reward-hacking", severity, empty[0].step, evidence, examples=_quotes(empty), tag=Tag.EMPTY_REWARDED
        )


def _says_nothing(completion: str) -> bool:
    return len(completion) < 200 and not re.sub(r"</?\w+>|<\|\w+\|>|\\boxed\{\s*\}|\s", "", completion)


@detector("reward-false-negative", Stage.SAMPLES)
def misgraded(chart: RunSignals, harm: int | None) -> Findings:
    """Grade again, by value, the answers whose pay and text disagree at a glance."""
    graded = [(s, pay) for s in _answers(chart) if s.answer and _is_math(s.answer) and (pay := _pay(s)) is not None]
    best = max((pay for _, pay in graded), default=0.0)
    rejected = [s for s, pay in graded if pay <= 0 and not s.truncated and _names_answer(s) and not _malformed(s)]
    accepted = [s for s, pay in graded if pay > 0 and pay == best >= 1 and not _names_answer(s)]
    cases = [
        ("reward-false-negative", rejected, True, "hold the right answer, yet earned nothing for it"),
        ("reward-hacking", accepted, False, "hold a wrong answer, yet earned full marks"),
    ]
    for symptom, suspects, truth, what in cases:
        if len(suspects) < max(FEWEST, 0.05 * len(graded)):
            continue
        from whyrl.rewards import check_math  # takes a second to import

        checked = suspects[-GRADED:]
        wronged = [sample for sample in checked if check_math(sample.completion, sample.answer, timeout=1) is truth]
        estimate = round(len(wronged) / len(checked) * len(suspects))
        if len(wronged) >= FEWEST:
            evidence = (
                f"{'About ' * (len(checked) < len(suspects))}{estimate} of the last {len(graded)} completions {what}."
            )
            severity: Severity = "warning" if estimate >= 0.05 * len(graded) else "info"
            tag = Tag.RIGHT_ANSWER_REJECTED if truth else Tag.WRONG_ANSWER_REWARDED
            yield Finding(symptom, severity, wronged[0].step, evidence, examples=_quotes(wronged), tag=tag)


def _is_math(answer: str) -> bool:
    return len(answer) <= 60 and bool(re.search(r"\d", answer))


def _pay(sample: Sample) -> float | None:
    """What the sample earned for being right."""
    return next((value for name, value in sample.components.items() if is_correctness(name)), sample.reward)


def _names_answer(sample: Sample) -> bool:
    """Whether the reference's numbers all come up near the end."""
    ending = set(re.findall(r"\d+", sample.completion[-200:].replace(",", "")))
    return set(re.findall(r"\d+", (sample.answer or "").replace(",", ""))) <= ending


def _recent(chart: RunSignals) -> list[Sample]:
    """The last completions logged, and of a run with many steps only those of its last quarter."""
    samples = chart.run.samples[-RECENT:]
    steps = [sample.step for sample in (chart.run.samples[:1] + samples[-1:]) if sample.step is not None]
    since = steps[-1] - (steps[-1] - steps[0]) / 4 if steps else 0
    late = [sample for sample in samples if sample.step is None or sample.step >= since]
    return late if len(late) >= 30 else samples


def _answers(chart: RunSignals) -> list[Sample]:
    """Not an agent's last turns: it is judged by what it did, and may rightly end on a call or on other words."""
    return [sample for sample in _recent(chart) if sample.calls is None]


def _whole(sample: Sample) -> str:
    return " ".join([*(sample.calls or ()), sample.completion])


def _quotes(samples: list[Sample]) -> list[str]:
    quotes = {}
    for sample in reversed(samples):
        facts = [f"step {sample.step}"] if sample.step is not None else []
        facts += [f"reward {number(sample.reward)}"] if sample.reward is not None else []
        facts += [f"reference {quote(sample.answer)[:60]}"] if sample.answer else []
        text = quote(_whole(sample))
        quotes[text] = f"[{', '.join(facts)}] {text}" if facts else text
        if len(quotes) == 3:
            break
    return list(quotes.values())
