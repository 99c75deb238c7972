"""Stable-Baselines3's SAC, with its defaults, scored on the same episodes as our scripts.

python -m benchmarks.sb3_sac --env-id Hopper-v4 --run-dir runs/sb3
"""

from dataclasses import dataclass
from typing import Any

import torch

from benchmarks import sb3_ppo
from plainrl import common


@dataclass
class Args(sb3_ppo.Args):
    total_timesteps: common.Count = 100_000  # env steps to train for


class Peer:
    """Its model, with the `act` of our agents."""

    def __init__(self, args: Args, edge: common.Edge) -> None:
        from stable_baselines3 import SAC

        self.edge = edge
        self.model = SAC("MlpPolicy", common.make_env(args).env, seed=args.seed, device="cpu")

    def parameters(self) -> Any:
        return self.model.policy.parameters()

    def act(self, obs: torch.Tensor, state: None, sample: bool) -> tuple[torch.Tensor, None]:
        actions, _ = self.model.predict(obs[0].numpy(), deterministic=not sample)
        return torch.as_tensor(self.edge.from_env(actions[None])), state


if __name__ == "__main__":
    sb3_ppo.main(Args, Peer)
