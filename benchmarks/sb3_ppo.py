"""Stable-Baselines3's PPO, with its defaults and VecNormalize, scored on the same episodes as our scripts.

python -m benchmarks.sb3_ppo --env-id Pendulum-v1 --run-dir runs/sb3
"""

import importlib.metadata
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from plainrl import common, support


@dataclass
class Args(common.RunArgs):
    total_timesteps: common.Count = 300_000  # env steps to train for, rounded up to whole batches


def has_bytes(edge: common.Edge) -> bool:
    """Whether any image is of bytes."""
    return any(edge.parts[keys].dtype == np.uint8 for keys in edge.images)


def split(edge: common.Edge, row: np.ndarray) -> dict[str, np.ndarray]:
    """Our row as the parts that its CNN takes: images with their channels first, and padded to at least 36 by 36."""
    sizes = [int(np.prod(shape)) for shape in edge.obs_shape]
    *images, rest = np.split(row.astype(np.float32), np.cumsum(sizes[:-1]))
    dtype = np.uint8 if has_bytes(edge) else np.float32
    parts = {"rest": rest} if len(rest) else {}
    for number, (image, shape) in enumerate(zip(images, edge.obs_shape)):
        padding = [(0, 0), *((0, max(36 - side, 0)) for side in shape[1:])]
        parts[f"image{number}"] = np.pad(image.reshape(shape), padding).astype(dtype)
    return parts


def with_images(edge: common.Edge) -> gym.Env:
    parts = split(edge, edge.arrange(np.zeros(len(edge.order))))
    bounds: Any = {key: (0, 255) if x.dtype == np.uint8 else (-np.inf, np.inf) for key, x in parts.items()}
    box: Any = gym.spaces.Box
    space = gym.spaces.Dict({key: box(*bounds[key], x.shape, x.dtype.type) for key, x in parts.items()})
    return gym.wrappers.TransformObservation(edge.env, lambda obs: split(edge, edge.observation(obs)), space)


class Peer:
    """Its model, with the `act` of our agents."""

    def __init__(self, args: Args, edge: common.Edge) -> None:
        from stable_baselines3 import PPO
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecNormalize

        self.edge = edge
        wrap: Any = with_images if edge.images else lambda ours: ours.env
        envs = make_vec_env(lambda: wrap(common.make_env(args)), seed=args.seed)
        self.envs: Any = VecNormalize(envs, norm_obs=not edge.images)
        policy = "MultiInputPolicy" if edge.images else "MlpPolicy"
        floats = {"normalize_images": False} if edge.images and not has_bytes(edge) else None  # or they are vectors
        self.model = PPO(policy, self.envs, policy_kwargs=floats, seed=args.seed, device="cpu")

    def parameters(self) -> Any:
        return self.model.policy.parameters()

    def act(self, obs: torch.Tensor, state: None, sample: bool) -> tuple[torch.Tensor, None]:
        seen = split(self.edge, obs[0].numpy()) if self.edge.images else self.envs.normalize_obs(obs[0].numpy())
        actions, _ = self.model.predict(seen, deterministic=not sample)
        return torch.as_tensor(self.edge.from_env(actions[None])), state


def train(args: Args, make_peer: Any = Peer) -> tuple[Any, dict[str, Any]]:
    torch.set_num_threads(args.torch_threads)
    start = time.perf_counter()
    with common.make_env(args) as edge:
        peer = make_peer(args, edge)
        peer.model.learn(args.total_timesteps)
        result: dict[str, Any] = {"steps": peer.model.num_timesteps, "seconds": time.perf_counter() - start}
        result |= common.evaluate(peer, edge, args)
    result |= {
        "expert_return": None,
        "versions": {"stable-baselines3": importlib.metadata.version("stable-baselines3")},
    }
    if args.run_dir:
        support.files.write_atomically(Path(args.run_dir, "result.json"), json.dumps(result).encode())
    return peer, result


def main(flags: type[Args], make_peer: Any) -> None:
    torch.distributions.Distribution.set_default_validate_args(False)  # the same scores, sooner
    with common.report_errors():
        returns = train(common.parse(flags, {}), make_peer)[1]["eval_returns"]
        print(f"Return over {len(returns)} episodes: {sum(returns) / max(len(returns), 1):.1f}")


if __name__ == "__main__":
    main(Args, Peer)
