"""This evidence concerns mixtures of experts. The benchmark has no such runs, so it takes the shared weights."""

import re

import numpy as np

from whyrl.doctor.causes.evidence.context import Context
from whyrl.doctor.causes.evidence.registry import evidence
from whyrl.doctor.signals import POINTS_AFTER_REGRESSION

MOE_NAME = re.compile(r"moe|mixtral|gpt-oss|deepseek-(v\d|r1$)|kimi|glm-4\.[5-9]|-a\d+b", re.IGNORECASE)


@evidence(rules_out="routing-flips expert-overload")
def no_sign_of_experts(log: Context) -> str | None:
    is_named = MOE_NAME.search(str(log.run.settings.get("model.name", "")))
    return (
        None if is_named or any("router/" in name for name in log.run.signals) else "nothing shows a mixture of experts"
    )


@evidence("moe.replay", rules_out="routing-flips")
def routes_replayed(log: Context) -> str | None:
    """Replay fixes the routes within a step, but the routers can still drift from one rollout to the next."""
    is_replayed = log.run.settings["moe.replay"] is True
    return "routes are replayed" if is_replayed and not log.finding("routing-flips") else None


def _flips(log: Context, name: str, minimum: float, when: str) -> str | None:
    """Look for changed routes as the trouble began. Afterwards there may be no gradient left to change any."""
    fractions = log[name].between(last=(log.harm_step or np.inf) + 1).values[-5:]
    is_high = log.is_unstable and len(fractions) and fractions.mean() >= minimum
    return f"a mean of {fractions.mean():.0%} of tokens changed their top expert {when}" if is_high else None


@evidence("router/sampler_flips", identifies="routing-flips")
def routes_differ_from_sampler(log: Context) -> str | None:
    return _flips(log, "router/sampler_flips", 0.05, "between sampler and trainer")


@evidence("router/flips", identifies="routing-flips", contradicts="off-policy-drift")
def routes_change_between_updates(log: Context) -> str | None:
    """With one update on fresh samples, no token is trained on after its route has changed."""
    is_reused = log["ratio_max"] or log["clip_fraction"].values.any() or log["staleness"].values.any()
    flips = _flips(log, "router/flips", 0.05, "across a step's updates") if is_reused else None
    return log.found("routing-flips") or flips


@evidence("router/flips", suggests="learning-rate")
def routes_change_in_one_step(log: Context) -> str | None:
    return _flips(log, "router/flips", 0.1, "in a single step")


@evidence(identifies="expert-overload")
def routers_collapsed_first(log: Context) -> str | None:
    """A damaged model also routes oddly, so a router collapse that follows a regression or drift is no cause."""
    finding = None if log.finding("routing-flips") else log.finding("router-collapse")
    is_first = finding and (finding.onset_step or 0) <= (log.harm_step or np.inf) + POINTS_AFTER_REGRESSION
    return log.found("router-collapse") if is_first else None
