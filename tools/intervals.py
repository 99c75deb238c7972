"""How sure a figure from a few seeds is, as Agarwal et al. 2021 (arXiv:2108.13264) advise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

DRAWS = 20_000
LEAST_SEEDS = 3  # with fewer, the spread between seeds is unknown


def mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(-1)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter (rounded down) of the scores."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(tasks: Any, statistic: Callable = interquartile_mean) -> np.ndarray:
    """A 95% interval for a statistic of all the tasks' scores. Each draw resamples every task's seeds."""
    rng = np.random.default_rng(0)
    drawn = np.hstack([rng.choice(np.sort(scores), (DRAWS, len(scores))) for scores in tasks])  # [draws, runs]
    return np.percentile(statistic(drawn), [2.5, 97.5])


def chance_of_the_gap(a: np.ndarray, b: np.ndarray) -> float:
    """Welch's t-test: how often seeds alone would put the two means this far apart, in either order."""
    if min(len(a), len(b)) < LEAST_SEEDS:
        return 1.0
    gap = abs(np.mean(a) - np.mean(b))
    errors = np.array([np.var(x, ddof=1) / len(x) for x in (a, b)])  # the squared standard errors
    if not errors.any():
        return float(gap == 0)
    freedom = errors.sum() ** 2 / (errors**2 / [len(a) - 1, len(b) - 1]).sum()
    # With t = sqrt(freedom) tan(angle), Student's density is in proportion to cos(angle) ** (freedom - 1).
    angles = np.linspace(0, math.pi / 2, 10_000)
    density = np.cos(angles) ** (freedom - 1)
    return float(density[angles >= math.atan(gap / math.sqrt(errors.sum() * freedom))].sum() / density.sum())
