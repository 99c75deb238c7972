"""Standardising neither magnifies a reading that never moved nor flattens a small one."""

import itertools

import numpy as np
import pytest
import torch

from algos import bc, bc_lstm, gail, gail_lstm, gail_sac, ppo
from benchmarks.tasks import Spike
from plainrl import common
from tests.helpers import ROOT, each, having, main, record, train
from tests.simulators import simulator

LEARNS = {"hidden_size": 16, "learning_rate": 1e-2, "eval_episodes": 50}


@pytest.mark.parametrize("size", [1e-8, 1e-6, 1e-3, 1, 1e6])
def test_readings_of_any_size_come_out_standard(size):
    x = torch.randn(500, 2) * size
    stats = common.RunningMeanStd((2,))
    for part in x.split(64):
        stats.update(part)
    assert stats(x).numpy() == pytest.approx(((x - x.mean(0)) / x.std(0)).numpy(), abs=0.03)


@pytest.mark.parametrize("value", [0, 0.1, -9.81, 12345.678])
def test_a_reading_that_never_moved_is_not_magnified(value):
    stats = common.RunningMeanStd((1,))
    for count in (7, 100, 33):
        stats.update(torch.full((count, 1), value))
    assert stats(torch.tensor([value + 0.01])).item() == pytest.approx(0.01, abs=2e-3)


def test_observations_of_a_millionth_are_learned_from():
    _, result = train(ppo, **simulator("Scaled", size=1e-6), **LEARNS, num_envs=16, total_timesteps=2560)
    assert np.mean(result["eval_returns"]) > -0.15  # a policy that ignores them has -0.5


def matched_demonstrations():
    """Perfect actions, beside four readings that are 0 throughout."""
    obs = np.zeros((200, 5), np.float32)
    obs[:, 0] = np.random.default_rng(0).uniform(-1, 1, 200)
    np.savez("d.npz", observations=obs, actions=obs[:, :1], terminations=np.ones(200), truncations=np.zeros(200))
    return "d.npz"


@each([bc, bc_lstm])
def test_a_clone_ignores_a_small_move_of_a_reading_that_was_constant(script):
    settings = {"demos": matched_demonstrations(), "updates": 200, "epochs": 5}
    _, result = train(script, **simulator("Scaled", steady=[0.01] * 4), **LEARNS, **settings)
    assert np.mean(result["eval_returns"]) > -0.08


@having("fit_statistics")
def test_an_imitator_tells_apart_readings_far_beyond_the_experts(script):
    """Three goals may lie close together by chance."""
    obs = np.float32([[-0.01], [0.01]] * 4)
    np.savez("d.npz", observations=obs, actions=obs, terminations=np.ones(8), truncations=np.zeros(8))
    agent, _ = train(script, **simulator("Scaled"), demos="d.npz", run_dir="run")
    for loaded in (agent, main(script, "--evaluate", "run")[0]):
        stats = getattr(loaded, "trunk", loaded).obs_stats
        assert stats(torch.tensor([[0.2], [-0.5]])).flatten().tolist() == pytest.approx([20, -50], rel=0.01)


@each([gail, gail_sac, gail_lstm])
def test_a_discriminator_ignores_a_small_move_of_a_reading_that_was_constant(script):
    train(script, **simulator("Scaled", steady=[0.01] * 4), demos=matched_demonstrations(), run_dir="run")
    disc = main(script, "--evaluate", "run")[0].discriminator
    obs = torch.tensor([[0.5, 0, 0, 0, 0], [0.5, 0.01, 0.01, 0.01, 0.01]])
    actions = torch.full((2, 1), 0.25)
    if script is gail_lstm:
        obs = torch.cat([obs, torch.zeros(2, disc.obs_size - 5)], 1)
    f = disc(disc.encode(obs, actions))
    assert abs(f[0] - f[1]) < 0.1


def test_statistics_that_were_saved_with_one_epsilon_keep_it():
    saved = torch.load(ROOT / "tests/fixtures/format1/ppo.pt")
    saved["state"]["agent"]["obs_stats.var"][:] = 1e-12
    torch.save(saved, "old.pt")
    stats = main(ppo, "--evaluate", "old.pt")[0].obs_stats
    assert stats(stats.mean + 1e-4).tolist() == pytest.approx([1] * 3, rel=0.01)
    assert stats(stats.mean + 1).tolist() == [10] * 3  # and their clip


@each([gail, gail_sac])
def test_only_fit_changes_a_discriminators_statistics(script):
    env = simulator("Scaled")
    agent, _ = train(script, **env, demos=record(**env))
    disc = agent.discriminator
    disc.stats = common.RunningMeanStd((2,))
    obs, actions = torch.randn(50, 1) * 3 + 7, torch.rand(50, 1)
    assert disc.encode(obs, actions)[:, 0].mean() > 5 and disc.stats.count == 0


@pytest.mark.parametrize("at", [3, 5000], ids=["first batch", "later"])
@pytest.mark.parametrize("batch", [10, 2000])
def test_one_wild_reading_does_not_take_over(at, batch):
    x = torch.randn(20_000, 2) * torch.tensor([1, 1e-4]) + 5
    wild = x.clone()
    wild[at] = 1e6
    stats = common.RunningMeanStd((2,))
    for part in wild.split(batch):
        stats.update(part)
    assert stats(x).std(0).min() > 0.6 and stats(x).mean(0).abs().max() < 0.1


def test_a_lasting_change_of_scale_is_followed():
    x = torch.cat([torch.randn(1000, 1), 1e5 * torch.randn(19_000, 1)])
    stats = common.RunningMeanStd((1,))
    for part in x.split(500):
        stats.update(part)
    assert stats.std().item() == pytest.approx(x.std().item(), rel=0.1)


@having("ReturnScaler")
@pytest.mark.parametrize("at", [0, 3])
def test_one_wild_reward_leaves_the_scale_of_the_others_and_its_own_size(script, at):
    def last_scaled_reward(wild):
        scaler = script.ReturnScaler(16, 0.99)
        never = torch.zeros(128, 16, dtype=bool)
        for iteration in range(6):
            fields = dict.fromkeys(script.Rollout._fields, never) | {"rewards": torch.ones(128, 16)}
            fields["rewards"][5, 0] = wild if iteration == at else 1
            scaled = scaler(script.Rollout(**fields)).rewards
            assert scaled[5, 0] / scaled[0, 0] == pytest.approx(fields["rewards"][5, 0])
        return scaled[0, 0].item()

    assert last_scaled_reward(-1e6) > 0.4 * last_scaled_reward(1)  # counted in full, it would leave a thousandth


@pytest.mark.slow
@pytest.mark.parametrize("what", ["reading", "reward"])
def test_ppo_balances_the_pole_after_a_spike(what):
    Spike.steps = itertools.count()
    _, result = ppo.train(ppo.Args("benchmarks.tasks:Spike-v0", {"what": what}, total_timesteps=80_000, run_dir="run"))
    assert np.mean(result["eval_returns"]) > 450
