"""Clues in the routers of a mixture of experts."""

from whyrl.doctor.clues import Case, Clue, found, on_policy
from whyrl.doctor.detectors.weighing import AFTERMATH


def absent(case: Case) -> str | None:
    """Only our own logs are sure to hold router signals for a mixture of experts."""
    run = case.chart.run
    return "the model has no routers" if run.framework == "whyrl" and not run.family("router") else None


def replayed(case: Case) -> str | None:
    return "routes are replayed" if case.chart.run.settings.get("moe.replay") is True else None


def flips(name: str, least: float, between: str) -> Clue:
    """As the trouble began. Afterwards there may be no gradient left to flip anything."""

    def clue(case: Case) -> str | None:
        shares = case.chart[name].between(last=(case.finding.onset_step or 0) + 1).values[-5:]
        if len(shares) and shares.mean() >= least:
            return f"{shares.mean():.0%} of tokens changed their top expert {between}"
        return None

    return clue


def flips_between_updates(case: Case) -> str | None:
    """With one update on fresh samples, no token is trained on after its route has changed."""
    chart = case.chart
    is_reused = chart["ratio_max"] or chart["clip_fraction"] or chart["staleness"].values.any()
    if on_policy(case) or (chart.run.framework == "whyrl" and not is_reused):
        return None
    return flips("router/flips", 0.05, "across a step's updates")(case)


def collapsed_first(case: Case) -> str | None:
    """A wrecked model also routes oddly, so a collapse that comes after the harm is no cause of it."""
    onset = next((finding.onset_step for finding in case.findings if finding.id == "router-collapse"), None)
    return found("router-collapse")(case) if (onset or 0) <= (case.finding.onset_step or 0) + AFTERMATH else None
