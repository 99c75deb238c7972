"""Stable-Baselines3's PPO, with its defaults and VecNormalize, scored on the same episodes as our scripts.

python -m benchmarks.sb3_ppo --env-id Pendulum-v1 --run-dir runs/sb3
"""

import importlib.metadata
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import common


@dataclass
class Args(common.RunArgs):
    total_timesteps: common.Count = 300_000  # env steps to train for, rounded up to whole batches


class Peer:
    """Its model, with the `act` of our agents."""

    def __init__(self, args: Args, edge: common.Edge) -> None:
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        self.edge = edge
        self.envs: Any = VecNormalize(make_vec_env(lambda: common.make_env(args).env, seed=args.seed))
        self.model = PPO("MlpPolicy", self.envs, seed=args.seed, device="cpu")

    def parameters(self) -> Any:
        return self.model.policy.parameters()

    def act(self, obs: torch.Tensor, state: None, sample: bool) -> tuple[torch.Tensor, None]:
        actions, _ = self.model.predict(self.envs.normalize_obs(obs.numpy()), deterministic=not sample)
        return torch.as_tensor(self.edge.from_env(actions)), state


def train(args: Args) -> tuple[Peer, dict[str, Any]]:
    torch.set_num_threads(args.torch_threads)
    start = time.perf_counter()
    with common.make_env(args) as edge:
        peer = Peer(args, edge)
        peer.model.learn(args.total_timesteps)
        result: dict[str, Any] = {"steps": peer.model.num_timesteps, "seconds": time.perf_counter() - start}
        result |= common.evaluate(peer, edge, args)
    result |= {
        "expert_return": None,
        "versions": {"stable-baselines3": importlib.metadata.version("stable-baselines3")},
    }
    if args.run_dir:
        common.write_atomically(Path(args.run_dir, "result.json"), json.dumps(result).encode())
    return peer, result


if __name__ == "__main__":
    torch.distributions.Distribution.set_default_validate_args(False)  # the same scores, sooner
    with common.report_errors():
        returns = train(common.parse(Args, {}))[1]["eval_returns"]
        print(f"Return over {len(returns)} episodes: {sum(returns) / max(len(returns), 1):.1f}")
