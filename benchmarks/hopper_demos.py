"""Four of the shipped Hopper episodes, as Hopper-v4 or seals/Hopper-v1 shows them."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.patching import ROOT


def with_distance(observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Whole episodes [E, T, ...] of Hopper-v4 as seals shows them. The rewards tell how far the hopper has come."""
    moves = 0.008 * (rewards - 1 + 0.001 * np.square(actions).sum(-1))  # a step lasts 0.008 s
    distances = moves.cumsum(1) - moves  # before each step
    return np.concatenate([distances[..., None], observations], -1)


def write(path: str | Path, seals: bool) -> float:
    """Write the first four, none of which has a fall. Returns their mean return."""
    with np.load(ROOT / "algos" / "demos" / "Hopper-v4.npz") as shipped:
        keys = ("observations", "actions", "rewards", "terminations", "truncations")
        arrays: Any = {key: shipped[key][:4000] for key in keys}
    if seals:
        episodes = (np.array(np.split(arrays[key], 4)) for key in ("observations", "actions", "rewards"))
        arrays["observations"] = np.concatenate(with_distance(*episodes))
    np.savez(path, **arrays)
    return float(arrays["rewards"].sum()) / 4
