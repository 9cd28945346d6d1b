"""Clues in an agent's log."""

from whyrl.doctor.chart import CLEAR, Chart
from whyrl.doctor.clues import Case, eval_outscores_reward
from whyrl.doctor.wording import moved, number

ACTIVITY = ("call", "tool", "search", "step", "edit", "turn")


def share(chart: Chart, name: str) -> float:
    return float(chart[name].values[-10:].mean()) if chart[name] else 0.0


def finishes_and_fails(case: Case) -> str | None:
    """No limit explains episodes that end by themselves, or that spend their turns going in circles."""
    chart = case.chart
    if not chart.never_succeeds or eval_outscores_reward(case):
        return None
    finished = 1 - share(chart, "truncated") - share(chart, "out_of_turns")
    if finished >= 0.1 and share(chart, "out_of_turns") < 0.75:  # else those that finish are those that give up
        return f"{finished:.0%} of episodes end within the limits, and fail all the same"
    return wastes_turns(case)


def wastes_turns(case: Case) -> str | None:
    wasted = max(share(case.chart, f"behaviour/{habit}") for habit in ("repeated", "invalid"))
    return f"{wasted:.0%} of episodes spend turns on repeated or invalid calls" if wasted >= 0.3 else None


def activity_paid(case: Case) -> str | None:
    chart = case.chart
    if chart[chart.correctness or ""].gain.z >= CLEAR:
        return None
    for name, curve in chart.bonuses.items():
        if any(word in name.lower() for word in ACTIVITY) and curve.gain.z >= CLEAR:
            return f"{name} {moved(curve.gain)}, and no more tasks were solved"
    return None


def unsampled_tokens(case: Case) -> str | None:
    """Tokens that were never sampled make a gap of nats. So does a very lossy sampler, but few run one unawares."""
    gap = case.chart["mismatch"]
    if case.chart.run.settings.get("sampler.quantization", "none") != "none":
        return None
    if case.chart.is_agent and gap and case.chart.in_usual_unit("mismatch") and min(gap.values[0], gap.start) >= 0.5:
        return (
            f"episodes hold tool output, and sampler and trainer differed by {number(gap.values[0])} nats a token "
            "from the first step, as if on tokens that were never sampled"
        )
    return None
