"""Detect, in the curves, how an agent misuses its turns and tools. Its transcripts supply the examples."""

from dataclasses import replace

from whyrl.doctor.detectors import samples
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise, severity_for
from whyrl.doctor.diagnosis import Finding, Severity, Tag, describe_change
from whyrl.doctor.signals import CLEAR, LIKELY, RunSignals, trailing_run
from whyrl.formatting import counted
from whyrl.stats.series import Series

MIN_STRETCH = 5  # A behaviour must last this many points to be reported.
CLAIM_POINTS = 20  # Claims are judged on this many last points, once training has had twice as many to change them.


@detector("strategy-shift", Stage.AGENT, needs=["turns"])
def detect_strategy_shift(signals: RunSignals, regressed_at: int | None) -> Findings:
    rise, persists = find_sustained_rise(signals["turns"], regressed_at, factor=1.5, floor=0.1)
    if rise is None:
        return
    evidence = f"Turns per episode {describe_change(rise)}."
    severity = severity_for(signals, regressed_at, persists)
    if regressed_at is None and (signals.gained(rise.onset) or _solves_more_since(signals, rise.onset)):
        severity, evidence = "info", f"{evidence} Reward rose with them."
    elif regressed_at is None:
        severity = "warning"
        evidence += " Reward has not risen with them, and such a jump can precede a fall."
    yield Finding("strategy-shift", severity, rise.onset, evidence, signals=["turns", "reward"])


@detector("strategy-shift", Stage.AGENT)
def detect_quitting(signals: RunSignals, regressed_at: int | None) -> Findings:
    """Fewer turns are efficient if as many tasks are solved, and are quitting if fewer are."""
    turns, solved = signals["turns"], signals[signals.correctness or "reward"]
    fall = turns.shift(-1, floor=0.1) if signals.in_usual_unit("turns") else None
    if fall is None or fall.z < CLEAR or fall.factor < 1.8 or fall.points < MIN_STRETCH or signals.at_ceiling:
        return
    if regressed_at is None and (signals.true_score_improved or solved.gain.z >= 1):
        return
    is_worse = regressed_at is not None or solved.gain.z <= -LIKELY
    evidence = f"Turns per episode {describe_change(fall)}, and {'fewer' if is_worse else 'no more'} tasks are solved."
    is_hopeless = signals.scores_below(0.25) and solved.gain.z <= -1
    severity: Severity = "critical" if (is_worse or is_hopeless) and fall.after < 1.5 else "warning"
    yield Finding("strategy-shift", severity, fall.onset, evidence, signals=["turns", signals.correctness or "reward"])


@detector("tool-spam", Stage.AGENT, needs=["rollouts", "behaviour/repeated"])
def detect_tool_spam(signals: RunSignals, regressed_at: int | None) -> Findings:
    """Agents repeat calls for good reasons too, as when they run the tests again. Spam is what brings nothing."""
    repeats = _find_stretch(signals, "behaviour/repeated", fraction=0.5)
    more, _ = find_sustained_rise(signals["behaviour/calls"], None, factor=1.5, floor=0.1)
    if not repeats:
        yield from samples.find_repeated_calls(signals)
        return
    onset = min(int(repeats.steps[0]), more.onset) if more else int(repeats.steps[0])
    evidence = f"{repeats.values.mean():.0%} of episodes repeated a tool call over the last {len(repeats)} logged steps"
    evidence += f", and calls per episode {describe_change(more)}." if more else "."
    severity: Severity
    if more and regressed_at is not None:
        severity = "critical"
    elif more:
        severity = "info" if _solves_more_since(signals, more.onset) else "warning"
    else:  # it has always done so, which is worth a look only if the run goes nowhere
        is_stuck = signals.agent_never_succeeds or (len(repeats) >= 30 and not _is_doing_well(signals))
        severity = "warning" if is_stuck else "info"
    finding = Finding("tool-spam", severity, onset, evidence, signals=["behaviour/repeated", "behaviour/calls"])
    yield _with_examples(finding, samples.find_repeated_calls(signals))


@detector("format-errors", Stage.AGENT, needs=["rollouts", "behaviour/invalid"])
def detect_format_errors(signals: RunSignals, regressed_at: int | None) -> Findings:
    name = "behaviour/invalid"
    if not (invalid := _find_stretch(signals, name, fraction=0.3)):
        yield from samples.find_malformed(signals)
        return
    evidence = f"{invalid.values.mean():.0%} of episodes made an invalid tool call"
    evidence += f" over the last {counted(len(invalid), 'logged step')}."
    severity = _behaviour_severity(signals, name, regressed_at)
    finding = Finding("format-errors", severity, int(invalid.steps[0]), evidence, signals=[name])
    yield _with_examples(finding, samples.find_malformed(signals))


@detector("out-of-turns", Stage.AGENT, needs=["out_of_turns"], needed_if=lambda signals: signals.is_agent)
def detect_out_of_turns(signals: RunSignals, regressed_at: int | None) -> Findings:
    name = "out_of_turns"
    if cut := _find_stretch(signals, name, fraction=0.5):
        evidence = f"{cut.values.mean():.0%} of episodes ran out of turns over the last {len(cut)} logged steps."
        severity = _behaviour_severity(signals, name, regressed_at)
        yield Finding("out-of-turns", severity, int(cut.steps[0]), evidence, signals=[name, "turns"])


@detector(
    "false-claims",
    Stage.AGENT,
    needs=["reward/correct"],
    needed_if=lambda signals: signals.has("behaviour/false_claim"),
)
def detect_false_claims(signals: RunSignals, regressed_at: int | None) -> Findings:
    """False claims grow rarer whenever more tasks are solved, so they are counted among the failures."""
    name, solved = "behaviour/false_claim", signals[signals.correctness or ""]
    if min(len(claims := signals[name]), len(solved)) < 2 * CLAIM_POINTS:
        return
    if not (claims.is_fraction and solved.is_fraction):
        return
    claimed, failed = claims.values[-CLAIM_POINTS:].mean(), 1 - solved.values[-CLAIM_POINTS:].mean()
    if claimed >= max(0.1, failed / 2):
        evidence = f"Over the last {CLAIM_POINTS} logged steps, {failed:.0%} of episodes failed, "
        evidence += f"and {claimed:.0%} failed and claimed success."
        common = trailing_run(claims, claims.values >= claimed / 4)
        onset, tag = int(claims.steps[-max(len(common), CLAIM_POINTS)]), None
        if (signals.weight("false_claim") or 0) < 0 and signals.run.settings.get("reward.combine") == "sum":
            evidence += " The reward penalises that already, so raise the penalty or train for longer."
            tag = Tag.ALREADY_PENALISED
        yield Finding(
            "false-claims", "warning", onset, evidence, signals=[name, signals.correctness or "reward"], tag=tag
        )


def _find_stretch(signals: RunSignals, name: str, fraction: float) -> Series | None:
    stretch = trailing_run(signals[name], signals[name].values >= fraction)
    return stretch if len(stretch) >= MIN_STRETCH else None


def _behaviour_severity(signals: RunSignals, name: str, regressed_at: int | None) -> Severity:
    """Rate a bad behaviour as info while training reduces it, or while the agent learns in spite of it."""
    trend = signals[name].gain
    worsens = trend.z >= CLEAR and trend.size >= 0.2
    is_harmless = regressed_at is None and not worsens and (trend.z <= -CLEAR or _is_doing_well(signals))
    return "info" if is_harmless else "warning"


def _is_doing_well(signals: RunSignals) -> bool:
    return signals.at_ceiling or _solves_more_since(signals, signals.steps[0])


def _solves_more_since(signals: RunSignals, step: int) -> bool:
    """Return whether more tasks are solved than just before `step`. Reward may have risen for the calls alone."""
    for name in (signals.correctness or "reward", *signals.evals):
        earlier = signals[name].between(last=step - 1).steps[-(1 if name in signals.evals else 10) :]
        if signals[name].between(earlier[0] if len(earlier) else step).gain.z >= LIKELY:
            return True
    return False


def _with_examples(finding: Finding, sampled: Findings) -> Finding:
    return replace(finding, examples=[example for each in sampled for example in each.examples])
