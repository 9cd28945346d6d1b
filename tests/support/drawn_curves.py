"""Curves for the doctor's tests, drawn through corners."""

import numpy as np


def curve(*corners, noise=0.05, seed=0):
    """Return straight lines through (step, value) corners, with noise in proportion."""
    steps, values = zip(*corners, strict=True)
    line = np.interp(np.arange(1, steps[-1] + 1), steps, values)
    return line * (1 + noise * np.random.default_rng([seed, len(corners)]).normal(size=len(line)))


def flat(value, **options):
    return curve((1, value), (100, value), **options)


def jump(before, after, at=60, **options):
    return curve((1, before), (at - 1, before), (at + 3, after), (100, after), **{"seed": 1, **options})


def spiked(values, at, value):
    return np.where(np.isin(np.arange(1, len(values) + 1), at), value, values)


def serious(diagnosis):
    return {finding.id: finding for finding in diagnosis.findings if finding.severity != "info"}
