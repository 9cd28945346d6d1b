"""Runs for the doctor to examine: drawn curves, and a simulator of healthy training with realistic noise."""

import numpy as np

from whyrl.runs import Run, Signal


def run_of(curves, framework="whyrl", stride=1, **fields):
    """A curve is a list of values at steps 1, 2, ... (times `stride`), or a dict of values by step."""
    signals = {}
    for name, curve in curves.items():
        steps = list(curve) if isinstance(curve, dict) else stride * np.arange(1, len(curve) + 1)
        values = list(curve.values()) if isinstance(curve, dict) else curve
        signals[name] = Signal(name, np.asarray(steps, np.int64), np.asarray(values, float))
    return Run("simulated", framework, signals, **{"method": "rl", **fields})


def healthy_run(seed, steps=None):
    """Return a run that learns. Its batch, pace, reward scale, logging interval and signals depend on the seed."""
    rng = np.random.default_rng(seed)
    steps = steps or int(rng.choice([40, 60, 100, 200, 400, 1000]))
    stride = int(rng.choice([1, 1, 5, 10])) if steps >= 200 else 1
    prompts = int(rng.choice([1, 2, 4, 8, 32, 128] if steps >= 200 else [8, 16, 32, 128]))
    time = np.arange(steps) / steps
    flat = min(
        rng.choice([0, 0, 0.1, 0.2]), 60 / steps
    )  # the fraction of the run that passes before anything is learned
    learned = 1 - np.exp(-rng.uniform(2, 12) * np.maximum(time - flat, 0))
    skill = rng.uniform(-2.5, 0.5) + rng.uniform(1.2, 4) * learned + _ar1_noise(rng, steps, 0.9, rng.uniform(0, 0.12))

    curves = _rewards(rng, skill, learned, prompts) | _dynamics(rng, learned, prompts)
    curves["grad_norm"] *= np.where(curves["zero_variance"] == 1, 1e-3, 1)
    kept = {name: curve for name, curve in curves.items() if name == "reward" or rng.random() < 0.7}
    logged = {name: curve[: steps // stride * stride].reshape(-1, stride).mean(axis=1) for name, curve in kept.items()}
    sizes = {f"eval/set{index}": int(rng.choice([30, 100, 500, 1319])) for index in range(rng.choice([0, 1, 1, 3]))}
    every = steps // int(rng.choice([2, 5, 10, 20]))
    for name, items in sizes.items():
        chances = _sigmoid(0.6 * skill[::every] + rng.normal(0, 0.5))
        logged[name] = dict(zip(range(0, steps, every), rng.binomial(items, chances) / items, strict=True))
    settings = {"train.steps": steps} if rng.random() < 0.5 else {}
    return run_of(logged, stride=stride, settings=settings, eval_items=sizes if rng.random() < 0.5 else {})


def _rewards(rng, skill, learned, prompts):
    """Groups are sampled on prompts of uneven difficulty, so the errors in reward and its variance correlate."""
    shape = (len(skill), prompts, rng.choice([4, 8, 16]))
    # Data is seldom shuffled perfectly: neighbouring batches are alike.
    difficulty = rng.normal(0, rng.uniform(0.5, 2), shape[:2]) + _ar1_noise(rng, len(skill), 0.6, 0.15)[:, None]
    right = rng.random(shape) < _sigmoid(skill[:, None] - difficulty)[..., None]
    well_formatted = rng.random(shape) < (0.5 + 0.49 * learned)[:, None, None]
    scale, offset = [(1, 0), (1, 0), (2, 0), (2, -1), (10, -15), (100, 0)][rng.integers(6)]
    style = rng.choice([0, 0.2])
    rewards = scale * (right + style * well_formatted) + offset
    spread = rewards.std(axis=2)
    curves = {
        "reward": rewards.mean(axis=(1, 2)),
        "reward_std": spread.mean(axis=1),
        "zero_variance": (spread < 1e-9).mean(axis=1),
    }
    parts = {
        "reward/correctness": right.mean(axis=(1, 2)),
        "reward/format": well_formatted.mean(axis=(1, 2)),
        "reward/strict_format": np.zeros(len(skill)),
    }
    return curves | (parts if style else {})


def _dynamics(rng, learned, prompts):
    """Entropy falls up to 40-fold, length halves or triples, and KL and the gradient throw wild spikes."""
    steps = len(learned)

    def jitter(size):
        heavy_tailed = rng.standard_t(4, steps) * size / prompts**0.3
        return np.exp(heavy_tailed + _ar1_noise(rng, steps, 0.9, size / 3))

    spikes = np.where(rng.random(steps) < rng.choice([0, 0.005, 0.02]), 10 ** rng.uniform(1, 6, steps), 1)
    lengths = rng.uniform(100, 2000) * rng.uniform(0.4, 3) ** learned * jitter(0.2)
    return {
        "entropy": rng.uniform(0.2, 1.5) * np.exp(-rng.uniform(-0.3, 3.7) * learned) * jitter(0.2),
        "response_length": lengths,
        "truncated": np.clip(rng.choice([0, 0.02, 0.1, 0.25]) * jitter(0.5), 0, 1),
        "kl": (1e-4 + 10 ** rng.uniform(-2.5, -0.3) * learned) * jitter(0.4) * spikes,
        "grad_norm": 10 ** rng.uniform(-1.5, 1) * rng.uniform(0.3, 2) ** learned * jitter(0.4) * spikes,
        "clip_fraction": np.clip(rng.uniform(0, 0.03) * jitter(0.5), 0, 1),
        "mismatch": rng.uniform(0.002, 0.025) * jitter(0.1),
        "time/step": (5 + lengths / 50) * jitter(0.1),
        "memory": np.maximum.accumulate(30 + lengths / 200),
    }


def _ar1_noise(rng, steps, memory, size):
    """Return an AR(1) process with standard deviation `size`."""
    kernel = memory ** np.arange(100) * size * np.sqrt(1 - memory**2)
    return np.convolve(rng.normal(size=steps + 99), kernel, "valid")


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))
