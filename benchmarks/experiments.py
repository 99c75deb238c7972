"""Every measured run, by name. A command is a script and its flags; all else is the script's defaults."""

from typing import Literal, NamedTuple


class Experiment(NamedTuple):
    command: str  # @NAME stands for the demonstrations of that expert
    target: float | None = None  # for the mean over seeds
    measure: Literal["return", "success", "normalised", "length"] = "return"
    episodes: int = 100
    seeds: tuple[int, ...] = (1, 2, 3)


TASK = "--env-id benchmarks.tasks:"
HOPPER = "--env-id Hopper-v4"

EXPERTS = {  # trained on seed 100; the scripted ones are in scripted.py
}

EXPERIMENTS = {
    "ppo-cartpole": Experiment("ppo --env-id CartPole-v1", 500),
    "ppo-hopper": Experiment(f"ppo {HOPPER}", 3000, episodes=50),
    "ppo_lstm-maze": Experiment(f"ppo_lstm {TASK}MazeS2-v0", 0.96, "success", episodes=500),
}
