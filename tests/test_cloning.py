"""The feed-forward cloning scripts, and what all three share."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from algos import bc, bc_flow, bc_lstm, ppo
from benchmarks import scripted
from plainrl import common
from tests.helpers import CLONES, ROOT, curve, each, main, refused, toy, train
from tools.policy import load_policy


def demos_of(lengths):
    rows = sum(lengths)
    everywhere = np.ones(rows, bool)
    steps = np.arange(rows, dtype=np.float32)[:, None]
    return common.Demos(steps, steps, ~everywhere, np.cumsum(lengths), everywhere, None, steps[:0], [])


def test_plain_cloning_needs_no_episode_ends_and_learns_the_mean():
    targets = np.linspace(-1, 1, 64).repeat(2)[:, None]
    np.savez("d.npz", obs=targets, actions=targets + np.tile([[-0.5], [0.5]], (64, 1)))
    train(bc, **toy("Match"), demos="d.npz", updates=200, run_dir="run")
    policy = load_policy("run")
    assert [policy([x]).item() for x in (-0.5, 0.7)] == pytest.approx([-0.5, 0.7], abs=0.1)


def test_the_flow_takes_one_of_two_ways_as_often_as_the_expert_and_never_their_mean():
    actions = np.where(np.arange(64) < 16, -1.5, 1.0)[:, None]
    np.savez("d.npz", obs=np.zeros((64, 1)), actions=actions, dones=np.ones(64))
    settings = {"updates": 500, "hidden_size": 32, "horizon": 1, "action_steps": 1, "batch_size": 128}
    agent, _ = train(bc_flow, **toy("Match"), demos="d.npz", **settings)
    sampled = 2 * agent.act(torch.zeros(2000, 1), sample=True)[0].flatten().numpy()  # the bounds are ±2
    assert np.mean(abs(sampled + 1.5) < 0.2) == pytest.approx(0.25, abs=0.1)
    assert np.mean(abs(sampled - 1) < 0.2) == pytest.approx(0.75, abs=0.1)


def test_a_chunk_never_crosses_an_episodes_end():
    chunks = bc_flow.chunk_rows(demos_of([3, 1, 4]), np.array([0, 1, 2, 3, 4, 7]), horizon=3)
    assert chunks.tolist() == [[0, 1, 2], [1, 2, 2], [2, 2, 2], [3, 3, 3], [4, 5, 6], [7, 7, 7]]


def flow_agent(**settings):
    return bc_flow.Agent((1,), Box(-1, 1, (2,)), bc_flow.Args(hidden_size=8, **settings))


def test_the_loss_is_the_error_of_the_velocity_on_a_straight_path():
    agent, seen = flow_agent(horizon=4, action_steps=4), []
    agent.velocity = lambda x, t, _: seen.extend([x, t]) or torch.ones_like(x)
    actions = torch.randn(500, 4, 2)
    loss = bc_flow.flow_loss(agent, torch.zeros(500, 1), actions)
    x_t, t = seen
    x_0 = (x_t - t * actions.flatten(1)) / (1 - t)
    assert loss.item() == pytest.approx((1 - actions.flatten(1) + x_0).square().mean().item(), rel=1e-3)
    assert x_0.std().item() == pytest.approx(1, abs=0.05) and len(t.unique()) == bc_flow.FLOW_STEPS


def test_a_chunk_is_played_in_order_and_then_the_policy_looks_again():
    agent = flow_agent(horizon=4, action_steps=3)
    agent.generate = lambda obs, noise: 100 * obs + torch.arange(8)
    state, played = None, []
    for step in range(5):
        action, state = agent.act(torch.full((1, 1), float(step)), state)
        played += action.round().tolist()
    assert played == [[0, 1], [2, 3], [4, 5], [300, 301], [302, 303]]


def test_the_flow_refuses_what_it_cannot_do():
    with refused("continuous actions"):
        train(bc_flow, env_id="CartPole-v1")
    with refused("--demo-subsample"):
        train(bc_flow, demo_subsample=2)


@each([bc, bc_flow])
def test_a_larger_file_gets_more_updates_and_a_small_one_enough(script):
    counts = [script.total_updates(rows, script.Args()) for rows in (10, 10**6, 10**7)]
    assert 5000 <= counts[0] < counts[1] < counts[2] and script.total_updates(10, script.Args(updates=0)) == 0


def test_recurrent_cloning_takes_more_epochs_over_a_small_file():
    files = [bc_lstm.cut_into_chunks(demos_of([20] * n), 64) for n in (32, 16_000)]
    counts = [bc_lstm.count_epochs(chunks, bc_lstm.Args()) for chunks in files]
    assert counts == [1000, 40]  # of 2 and of 1,000 updates


@each(CLONES)
def test_the_loss_is_shown(script, capsys):
    train(script, run_dir="run")
    assert f"loss {curve('run', 'losses/training')[-1][1]:.4g}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("expert", "least"), [("turn", 1), ("park", 0.75), ("berth", 0.9)])
def test_recurrent_cloning_learns_from_a_small_file_with_no_flags(expert, least):
    scripted.record(expert, "d.npz")
    task = ["--env-id", scripted.EXPERTS[expert][0], "--demos", "d.npz"]
    _, result = main(bc_lstm, *task, "--eval-episodes", 50, "--seed", 102)
    assert np.mean(result["eval_successes"]) >= least


@pytest.mark.slow
def test_a_controller_that_takes_differences_of_its_sensors_is_cloned():
    scripted.record("pilot", "d.npz")
    _, result = main(bc_lstm, "--env-id", "benchmarks.tasks:BlindLander-v0", "--demos", "d.npz")
    assert np.mean(result["eval_returns"]) > 200  # the pilot has 287, and a clone without the changes crashes


LARGE = """
import gymnasium as gym, numpy as np, resource, sys
from algos import gail
from tests.envs import Box, Discrete, Toy

class Large(Toy):
    observation_space = Box(0, 255, (84, 84, 3), np.uint8) if sys.argv[1] == "frames" else Discrete(10_000)
    observe = lambda self: self.observation_space.sample()

gym.register("Large-v0", Large, max_episode_steps=10)
sizes = dict(num_envs=2, num_steps=8, total_timesteps=16, disc_steps=1, eval_episodes=0)
for file in ("few.npz", "many.npz"):
    gail.train(gail.Args("Large-v0", demos=file, **sizes))
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize(
    ("kind", "shape", "most"), [("frames", (10_000, 84, 84, 3), 3 * 212e6), ("cells", (50_000,), 1e8)]
)
def test_large_demonstrations_take_little_more_memory_than_their_size(kind, shape, most):
    for file, rows in (("few.npz", 500), ("many.npz", shape[0])):
        flags = np.arange(rows) % 10 == 9
        np.savez(
            file,
            observations=np.ones((rows, *shape[1:]), np.uint8),
            actions=flags,
            terminations=flags,
            truncations=0 * flags,
        )
    done = subprocess.run(
        [sys.executable, "-c", LARGE, kind], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True
    )
    few, many = (int(line.split()[1]) for line in done.stdout.splitlines() if line.startswith(b"peak"))
    assert many - few < most


@pytest.mark.parametrize("side", ["OBSERVATIONS", "ACTIONS"])
def test_a_million_options_are_refused_with_the_limit(side, monkeypatch):
    monkeypatch.setitem(getattr(sys.modules["tests.envs"], side), "discrete", Discrete(10**6))
    with refused("the limit is 100,000"):
        train(ppo, **toy("Spaces", obs="discrete"))


@each([bc, bc_flow])
def test_an_extension_reaches_any_total(script):
    train(script, updates=30, run_dir="run")
    assert main(script, "--resume", "run", "--updates", 100)[1]["steps"] == 100


@pytest.mark.parametrize("script", [bc, bc_lstm], ids=["bc", "bc_lstm"])
def test_a_clones_noise_is_in_its_experts_units(script):
    actions = np.tile([[0.01, 0.05], [0.012, 0.05]], (10, 1))  # within bounds of 0.1, the first spreads by a hundredth
    np.savez("d.npz", observations=np.zeros((20, 3)), actions=actions, terminations=np.arange(20) % 5 == 4)
    settings = toy("Spaces", actions="narrow") | {"demos": "d.npz"}
    assert train(script, **settings)[0].log_std.exp().tolist() == pytest.approx([0.05, 0.01], rel=1e-3)
    assert train(script, **settings, init_log_std=-1)[0].log_std.tolist() == [-1, -1]


@each([bc, bc_lstm])
def test_the_clone_of_an_expert_that_swings_between_the_bounds_gets_little_noise(script):
    np.savez("d.npz", observations=np.zeros((20, 3)), actions=np.tile([[-2.0], [2]], (10, 1)), dones=np.ones(20))
    assert train(script, env_id="Pendulum-v1", demos="d.npz")[0].log_std.exp().item() == pytest.approx(0.1)


def test_a_clone_ignores_a_direction_that_its_demonstrations_never_move_in():
    """Two readings always agree. The smallest weights that fit treat them alike, so their difference has no effect."""
    x = np.linspace(-1, 1, 64)[:, None]
    np.savez("d.npz", observations=np.c_[x, x, 0 * x], actions=x)
    agent, _ = main(bc, "--env-id", "Pendulum-v1", "--demos", "d.npz", "--batch-size", 32, "--eval-episodes", 0)
    actions, _ = agent.act(torch.tensor([[1.0, -1, 0], [-1, 1, 0], [0, 0, 1], [0, 0, -1]]))
    assert actions.abs().max() < 0.03
