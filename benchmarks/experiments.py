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

EXPERTS: dict[str, str] = {  # trained on seed 100; the scripted ones are in scripted.py
}

EXPERIMENTS = {
    "ppo-cartpole": Experiment("ppo --env-id CartPole-v1", 500),
    "ppo-hopper": Experiment(f"ppo {HOPPER}", 3000, episodes=50),
    "gail-hopper": Experiment(f"gail {HOPPER}", 0.95, "normalised", episodes=50, seeds=(1, 2, 3, 4, 5)),
    "gail-swing": Experiment("gail --env-id MountainCar-v0 --demos @swing", 0.15, "length"),
    "gail-fall": Experiment("gail --env-id CartPole-v1 --demos @fall", 0.15, "length"),
    "gail-balance": Experiment("gail --env-id CartPole-v1 --demos @balance", 0.15, "length"),
    "a2c-cartpole": Experiment("a2c --env-id CartPole-v1", 475),
    "trpo-cartpole": Experiment("trpo --env-id CartPole-v1", 475),
    "a2c-hopper": Experiment(f"a2c {HOPPER}", 1200, episodes=50),
    "trpo-hopper": Experiment(f"trpo {HOPPER}", 3000, episodes=50),
    **{f"{s}-dot": Experiment(f"{s} {TASK}Dot-v0", 0.95, "success") for s in ("a2c", "trpo", "ppo")},
    "ppo_lstm-maze": Experiment(f"ppo_lstm {TASK}MazeS2-v0", 0.96, "success", episodes=500),
}
