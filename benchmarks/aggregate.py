"""One figure for many tasks and seeds, as Agarwal et al. 2021 (arXiv:2108.13264) advise."""

import numpy as np


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis, without the lowest and the highest quarter (rounded down) of the scores."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(-1)


def bootstrap_interval(scores: np.ndarray, draws: int = 20_000) -> np.ndarray:
    """A 95% interval for the interquartile mean of scores [tasks, seeds]. Each draw resamples every task's seeds."""
    seeds = np.random.default_rng(0).integers(scores.shape[1], size=(draws, *scores.shape))
    drawn = np.take_along_axis(scores[None], seeds, axis=2)  # [draws, tasks, seeds]
    return np.percentile(interquartile_mean(drawn.reshape(draws, -1)), [2.5, 97.5])
