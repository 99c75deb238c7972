"""What five details buy: a script as shipped, and a copy with one of them undone.

python -m benchmarks.ablations
"""

import tempfile
from typing import Any, NamedTuple

import numpy as np
import tyro

import common
from algos import gail
from benchmarks.patching import patched_module
from benchmarks.sweep import RESULTS, provenance, resolve, save


class Ablation(NamedTuple):
    title: str
    fault: str
    script: str
    settings: dict[str, Any]
    diff: str
    eval_kwargs: str = "{}"


SMALL: dict[str, Any] = dict(num_envs=8, num_steps=32, update_epochs=4, num_minibatches=2, learning_rate=3e-3)
FULL_SIZE = {name: getattr(gail.Args, name) for name in SMALL}
PATIENT: dict[str, Any] = dict(gamma=0.99, gradient_penalty=1.0)  # a longer horizon and a smoother D: a larger bias
ABLATIONS = {
    "limit": Ablation(
        "CashOut: trained on 2 steps,\nplayed for 100",
        "time limit as\nan ending",
        "ppo",
        {"env_id": "benchmarks.tasks:CashOut-v0", "total_timesteps": 10_000, "gamma": 0.9},
        """@@ compute_gae
-    deltas = rollout.rewards + gamma * next_values * ~rollout.terminated - values  # δ_t
+    deltas = rollout.rewards + gamma * next_values * ~(rollout.terminated | rollout.truncated) - values
""",
        '{"max_episode_steps": 100}',
    ),
    "bias": Ablation(
        "CartPole: imitating an expert\nwhose return is 9",
        "-log(1 - D) as\nthe reward",
        "gail",
        {"env_id": "CartPole-v1", "total_timesteps": 10_000, "demos": "@fall", "disc_steps": 2} | PATIENT,
        """@@ Args
-    reward: Literal["endings", "absorbing", "logit", "positive", "negative"] = "endings"
+    reward: str = "positive"
""",
    ),
    "endings": Ablation(
        "Pillar: a goal ends with 1,\nand a crash with -1",
        "one absorbing\nstate",
        "gail",
        {"env_id": "benchmarks.tasks:Pillar-v0", "total_timesteps": 150_000, "demos": "@steer"} | FULL_SIZE,
        """@@ train
         absorbing = AbsorbingStates(disc, demos, args)
+        absorbing.w = 0
""",
    ),
    "memory": Ablation(
        "Recall",
        "memory never\nreset",
        "ppo_lstm",
        {"env_id": "benchmarks.tasks:Recall-v0", "total_timesteps": 15_000, "hidden_size": 32},
        """@@ collect_rollout
-        state = next_state * goes_on[:, None]  # a new episode has no past
+        state = next_state
""",
    ),
    "statistics": Ablation(
        "CartPole",
        "normaliser\nleft behind",
        "ppo",
        {"env_id": "CartPole-v1", "total_timesteps": 20_000},
        """@@ train
+            agent.obs_stats = common.RunningMeanStd(envs.obs_shape)  # as when only the weights are loaded
             return agent, run.finish()
""",
    ),
}


def score(ablation: Ablation, diff: str, seed: int) -> float:
    script = patched_module(ablation.script, diff)
    settings = {k: resolve(v, seed) if k == "demos" else v for k, v in (SMALL | ablation.settings).items()}
    with tempfile.TemporaryDirectory() as folder:
        agent, _ = script.train(script.Args(**settings, seed=seed, device="cpu", run_dir=folder, eval_episodes=0))
    args = common.RunArgs(ablation.settings["env_id"], ablation.eval_kwargs, seed=seed, eval_episodes=100)
    return float(np.mean(common.evaluate(agent, common.make_env(args), args)["eval_returns"]))


def main() -> None:
    """Measure each ablation that has no file in benchmarks/results."""
    for name, ablation in ABLATIONS.items():
        if not (RESULTS / f"ablation-{name}.json").exists():
            returns = [[score(ablation, diff, seed) for seed in (1, 2, 3)] for diff in ("", ablation.diff)]
            save(f"ablation-{name}", provenance() | {"returns": returns})


if __name__ == "__main__":
    tyro.cli(main)
