"""The healthy and unhealthy runs that docs/questions.md shows.

python -m benchmarks.curves
"""

from typing import NamedTuple

import tyro

from benchmarks.experiments import TASK, Experiment
from benchmarks.sweep import RESULTS, learning_curve, provenance, run, save


class Case(NamedTuple):
    command: str  # the healthy run
    faults: tuple[str, ...]  # each is added to it for another run
    tags: tuple[str, ...]


RETURN = "charts/episodic_return"
CASES = {
    "ppo": Case(
        "ppo --env-id CartPole-v1 --total-timesteps 60000",
        ("--learning-rate 0.1", "--learning-rate 1e-5"),
        (RETURN, "losses/approx_kl", "losses/entropy"),
    ),
    "ppo_lstm": Case(
        f"ppo_lstm {TASK}CartPoleNoVelocity-v1 --total-timesteps 30000",
        ("--no-memory",),
        (RETURN, "losses/explained_variance", "losses/entropy"),
    ),
    "gail": Case(
        "gail --env-id Hopper-v4 --total-timesteps 80000 --bc-coef 0",
        ("--reward logit", "--disc-learning-rate 1e-6"),
        (RETURN, "losses/discriminator_loss", "charts/imitation_reward"),
    ),
}


def main() -> None:
    """Run each case that has no file in benchmarks/results, on seed 1."""
    for name, case in CASES.items():
        if (RESULTS / f"curves-{name}.json").exists():
            continue
        runs = {}
        for fault in ("", *case.faults):
            folder = run(f"curves-{name}", Experiment(f"{case.command} {fault}", episodes=0), seed=1)
            runs[fault] = {tag: learning_curve(folder, tag=tag) for tag in case.tags}
        save(f"curves-{name}", provenance() | {"runs": runs})


if __name__ == "__main__":
    tyro.cli(main)
