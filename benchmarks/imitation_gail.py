"""The imitation library's GAIL, with the settings that it tuned for seals/Hopper-v1. sooner.py runs this file.

imitation needs older packages than plainrl does, so give it a virtual environment of its own:

pip install torch==2.13.0 imitation==1.0.1 "setuptools<81" mujoco imageio
"""

import json
import sys

import numpy as np
import torch
from imitation.algorithms.adversarial.gail import GAIL
from imitation.data.types import Transitions
from imitation.policies.base import NormalizeFeaturesExtractor
from imitation.rewards.reward_nets import BasicRewardNet, NormalizedRewardNet
from imitation.util import logger
from imitation.util.networks import RunningNorm
from imitation.util.util import make_vec_env
from stable_baselines3 import PPO

from benchmarks.stopwatch import HOPPER, Stopwatch


def read(path: str) -> Transitions:
    data = np.load(path)
    ended = data["terminations"] | data["truncations"]
    rows = np.arange(len(ended))
    obs, next_obs = data["observations"][rows], data["observations"][rows + ~ended[rows]]  # its D reads no next_obs
    return Transitions(obs, data["actions"][rows], np.array([{}] * len(rows)), next_obs, ended[rows])


def main(demos: str, env_kwargs: str, seed: int, goal: float, limit: float) -> None:
    torch.set_num_threads(1)
    envs = make_vec_env(HOPPER, rng=np.random.default_rng(seed), n_envs=8, env_make_kwargs=json.loads(env_kwargs))
    policy = {"activation_fn": torch.nn.ReLU, "features_extractor_class": NormalizeFeaturesExtractor}
    settings = {"n_steps": 512, "batch_size": 512, "n_epochs": 20, "learning_rate": 4.4e-5, "clip_range": 0.1}
    settings |= {"gamma": 0.995, "gae_lambda": 0.98, "ent_coef": 0.00126, "vf_coef": 0.2, "max_grad_norm": 0.9}
    learner = PPO("MlpPolicy", envs, policy_kwargs=policy, seed=seed, device="cpu", **settings)  # type: ignore[arg-type]
    net = BasicRewardNet(envs.observation_space, envs.action_space, normalize_input_layer=RunningNorm)
    trainer = GAIL(
        demonstrations=read(demos),
        demo_batch_size=128,
        venv=envs,
        gen_algo=learner,
        reward_net=NormalizedRewardNet(net, RunningNorm),
        gen_replay_buffer_capacity=4096,
        n_disc_updates_per_round=8,
        allow_variable_horizon=True,
        custom_logger=logger.configure(format_strs=[]),
    )
    with (watch := Stopwatch(goal, limit, env_kwargs)):
        trainer.train(
            3_000_000, lambda _: watch.check(learner.num_timesteps, lambda x: learner.predict(x, deterministic=True)[0])
        )
    print(json.dumps(watch.result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
