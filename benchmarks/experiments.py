"""Every measured run, by name. A command is a script and its flags; all else is the script's defaults."""

from typing import Literal, NamedTuple


class Experiment(NamedTuple):
    command: str  # @NAME stands for the demonstrations of that expert
    target: float | None = None  # for the mean over seeds
    measure: Literal["return", "success", "normalised", "length"] = "return"
    episodes: int = 100
    seeds: tuple[int, ...] = (1, 2, 3)


TASK = "--env-id benchmarks.tasks:"
HOPPER, CARTPOLE, PENDULUM = "--env-id Hopper-v4", "--env-id CartPole-v1", "--env-id Pendulum-v1"
FROM_GAIL = "--init-from runs/benchmarks/gail-hopper__{seed} --total-timesteps 100000"  # measure gail-hopper first

EXPERTS = {  # trained on seed 100; the scripted ones are in scripted.py
    "wobbly": f"ppo_lstm {TASK}CartPoleNoVelocity-v1 --total-timesteps 20000 --eval-episodes 50",
    "recall": f"ppo_lstm {TASK}Recall-v0 --eval-episodes 100",
    "pendulum": f"ppo_lstm {TASK}PendulumNoVelocity-v1 --eval-episodes 100",
}


def with_control(name: str, command: str, target: float) -> dict[str, Experiment]:
    return {name: Experiment(command, target), f"{name}-control": Experiment(f"{command} --no-memory")}


EXPERIMENTS = {
    "ppo-hopper": Experiment(f"ppo {HOPPER}", 3000, episodes=50),
    "trpo-hopper": Experiment(f"trpo {HOPPER}", 3000, episodes=50),
    "a2c-hopper": Experiment(f"a2c {HOPPER}", 1200, episodes=50),
    "ppo-cartpole": Experiment(f"ppo {CARTPOLE}", 500),
    "trpo-cartpole": Experiment(f"trpo {CARTPOLE}", 475),
    "a2c-cartpole": Experiment(f"a2c {CARTPOLE}", 475),
    **{f"{name}-dot": Experiment(f"{name} {TASK}Dot-v0", 0.95, "success") for name in ("ppo", "trpo", "a2c")},
    "gail-hopper": Experiment(f"gail {HOPPER}", 0.95, "normalised", episodes=50, seeds=(1, 2, 3, 4, 5)),
    "gail-swing": Experiment("gail --env-id MountainCar-v0 --demos @swing", 0.15, "length"),
    "gail-fall": Experiment(f"gail {CARTPOLE} --demos @fall", 0.15, "length"),
    "gail-balance": Experiment(f"gail {CARTPOLE} --demos @balance", 0.15, "length"),
    "gail-foreign-cartpole": Experiment(f"gail {CARTPOLE} --demos @imitation_cartpole", 450),
    "gail-foreign-pendulum": Experiment(f"gail {PENDULUM} --demos @stable_baselines_pendulum", -200),
    "ppo-tuned": Experiment(f"ppo {HOPPER} {FROM_GAIL} --gamma 0.997 --gae-lambda 0.98", episodes=50),
    **with_control("ppo_lstm-repeat", f"ppo_lstm {TASK}RepeatPreviousEasy-v0", 0.98),
    **with_control("ppo_lstm-position", f"ppo_lstm {TASK}PositionOnlyCartPoleEasy-v0", 0.98),
    **with_control("ppo_lstm-pendulum", f"ppo_lstm {TASK}PendulumNoVelocity-v1", -180),
    **with_control("ppo_lstm-minigrid", f"ppo_lstm {TASK}MemoryS9-v0", 0.92),
    "ppo_lstm-maze": Experiment(f"ppo_lstm {TASK}MazeS2-v0", 0.96, "success", episodes=500),
    **with_control("trpo_lstm-cartpole", f"trpo_lstm {TASK}CartPoleNoVelocity-v1", 475),
    **with_control("gail_lstm-recall", f"gail_lstm {TASK}Recall-v0 --demos @recall", 0.95),
    **with_control("bc_lstm-recall", f"bc_lstm {TASK}Recall-v0 --demos @recall", 0.95),
    "bc_lstm-pendulum": Experiment(f"bc_lstm {TASK}PendulumNoVelocity-v1 --demos @pendulum", 0.95, "normalised"),
    "bc_lstm-pendulum-control": Experiment(
        f"bc_lstm {TASK}PendulumNoVelocity-v1 --demos @pendulum --no-memory", None, "normalised"
    ),
    "bc_lstm-foreign-cartpole": Experiment(f"bc_lstm {CARTPOLE} --demos @imitation_cartpole", 450),
    "bc_lstm-foreign-pendulum": Experiment(f"bc_lstm {PENDULUM} --demos @stable_baselines_pendulum", -200),
}
