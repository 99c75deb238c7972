"""The squashed policy, the replay buffer, and the losses of SAC and of GAIL with SAC."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions, nn

from algos import gail_sac, sac, tdmpc2
from plainrl import common
from tests.helpers import OFF_POLICY, ROOT, build, each, main, name, play, refused, toy, train, weights

soft = each([sac, gail_sac])
COUNTER = toy("Counter", length=99, continuous=True)


def table(script, monkeypatch, *argv):
    """The rows of the replay buffer after this command."""
    buffers, init = [], script.Replay.__init__
    monkeypatch.setattr(script.Replay, "__init__", lambda self, *x: init(self, *x) or buffers.append(self))
    main(script, *argv)
    return buffers[0].table[: len(buffers[0])]


@each(OFF_POLICY)
def test_log_probabilities_equal_torchs_and_survive_saturation(script):
    mean, log_std = torch.randn(2, 50, 3, dtype=torch.float64) / 2
    actions, log_probs = script.SquashedGaussian(mean, log_std).sample()
    squashed = distributions.TransformedDistribution(
        distributions.Normal(mean, log_std.exp()), distributions.TanhTransform()
    )
    torch.testing.assert_close(log_probs, squashed.log_prob(actions).sum(-1))
    assert script.SquashedGaussian(torch.tensor([-99.0, 99]), torch.zeros(2)).sample()[1].isfinite()


@each(OFF_POLICY)
def test_the_buffer_keeps_the_latest_steps_whole(script):
    agent, envs, _ = build(script, **toy("Counter", continuous=True), num_envs=1)
    replay = script.Replay(4, 1, 1)
    replay.add(play(script, agent, envs, 2))
    assert set(replay.sample(50).obs.flatten().tolist()) == {0, 1}
    replay.add(last := play(script, agent, envs, 4))
    batch = replay.sample(50)
    assert set(batch.actions.flatten().tolist()) == set(last.actions.flatten().tolist())
    assert batch.next_obs.equal(batch.obs + 1) and batch.terminated.equal(batch.obs[:, 0] == 2)


@each(OFF_POLICY)
def test_a_resume_restores_the_buffer_and_drops_a_killed_runs_rows(script, monkeypatch):
    train(script, **COUNTER, buffer_size=20, total_timesteps=48, run_dir="run")
    written = np.fromfile("run/replay.bin", np.float32).reshape(48, 6)
    assert written[:, 0].tolist() == np.repeat(range(24), 2).tolist()
    Path("run/replay.bin").write_bytes(written.tobytes() + b"half a row")
    assert table(script, monkeypatch, "--resume", "run").tolist() == written[[*range(40, 48), *range(28, 40)]].tolist()
    larger = table(
        script, monkeypatch, "--resume", "run", "--buffer-size", 99, "--total-timesteps", 64, "--run-dir", "new"
    )
    assert larger[:48].tolist() == written.tolist() and larger.numpy().tobytes() == Path("new/replay.bin").read_bytes()


def test_a_checkpoint_holds_no_rows_and_writes_each_once(monkeypatch):
    train(sac, **COUNTER, run_dir="run")
    size = Path("run/checkpoint.pt").stat().st_size
    Path("run/replay.bin").write_bytes(marked := np.full((32, 6), 0.5, np.float32).tobytes())
    monkeypatch.setattr("plainrl.support.runs.CHECKPOINT_SECONDS", 0)
    main(sac, "--resume", "run", "--total-timesteps", 320)
    assert Path("run/replay.bin").read_bytes().startswith(marked) and Path("run/replay.bin").stat().st_size == 320 * 24
    assert Path("run/checkpoint.pt").stat().st_size < size + 4000  # the new rows alone would take 6,912


def test_without_its_buffer_a_run_can_be_evaluated_but_not_resumed():
    _, result = train(sac, run_dir="run")
    shutil.copy("run/checkpoint.pt", ".")
    assert main(sac, "--evaluate", ".")[1]["eval_returns"] == result["eval_returns"]
    with refused("replay.bin is missing"):
        main(sac, "--resume", ".")


@each(OFF_POLICY)
@pytest.mark.parametrize("ratio", [0.1, 2])
def test_the_ratio_of_updates_to_steps(script, ratio, monkeypatch):
    calls = []
    monkeypatch.setattr(script, "update", lambda *_: calls.append(1) or {})
    train(script, update_ratio=ratio, learning_starts=32, total_timesteps=112)
    assert len(calls) == int(ratio * (112 if script is tdmpc2 else 80))  # TD-MPC2 makes up for the wait


@each(OFF_POLICY)
def test_a_target_network_moves_a_fraction_of_the_way(script):
    slow, fast = nn.Linear(2, 2), nn.Linear(2, 2)
    expected = 0.75 * weights(slow) + 0.25 * weights(fast)
    script.polyak_update(slow, fast, 0.25)
    torch.testing.assert_close(weights(slow), expected)


def fixed_agent(script, monkeypatch):
    """Everywhere, the critics are sure of 2 and 3, and their targets of 4 and 1. α is 0.5, and log π is -2."""
    agent, _, args = build(script, gamma=0.9, target_entropy_scale=0.5)
    agent.log_alpha.data.fill_(np.log(0.5))
    for critic, values in ((agent.critic, [2, 3]), (agent.critic_target, [4, 1])):
        for network, value in zip(critic.networks, values):
            network[-1].weight.data.zero_()
            if script is sac:
                network[-1].bias.data = torch.where((critic.bins - value).abs() < 0.01, 0.0, -32.0)
            else:
                network[-1].bias.data.fill_(value)
    monkeypatch.setattr(script.SquashedGaussian, "sample", lambda pi: (pi.median(), 0 * pi.mean[:, 0] - 2))
    return agent, args


targets = pytest.mark.parametrize(
    ("terminated", "truncated", "y"), [(0, 0, 2.1), (0, 1, 2.1), (1, 0, 0.3), (1, 1, 0.3)]
)


@targets
def test_the_plain_critics_target(terminated, truncated, y, monkeypatch):
    """The reward is 0.3, the lower target 1, and the entropy's bonus 1."""
    agent, args = fixed_agent(gail_sac, monkeypatch)
    ends = torch.tensor([[terminated], [truncated]]).bool()
    step = gail_sac.Transitions(torch.ones(1, 3), torch.ones(1, 2), torch.ones(1, 3), torch.tensor([0.3]), *ends)
    gail_sac.critic_loss(agent, step, args.gamma).backward()
    assert [network[-1].bias.grad.item() for network in agent.critic.networks] == pytest.approx([2 - y, 3 - y], 1e-5)


def test_the_imitators_critic_does_not_extrapolate_without_bound():
    torch.manual_seed(0)
    critic, obs, actions = gail_sac.Critic(5, 32), torch.randn(64, 3), torch.randn(64, 2)
    torch.testing.assert_close(critic(1e3 * obs, 1e3 * actions), critic(1e6 * obs, 1e6 * actions), atol=0.01, rtol=0)


@targets
def test_the_distributional_critics_target(terminated, truncated, y, monkeypatch):
    """The reward is 0.3, the lower target 1, and the entropy's bonus 1. Either y lies halfway between two bins."""
    agent, args = fixed_agent(sac, monkeypatch)
    ends = torch.tensor([terminated, truncated]).bool().view(2, 1, 1)
    obs = torch.ones(1, 1, 3)
    step = sac.Transitions(obs, torch.ones(1, 1, 2), obs, torch.tensor([[0.3]]), *ends)
    sac.critic_loss(agent, sac.make_batch(step, args.gamma)).backward()
    for network in agent.critic.networks:
        target = network[-1].bias.softmax(0) - network[-1].bias.grad  # a cross-entropy's gradient is p - target
        assert agent.critic.bins[target > 0.01].tolist() == pytest.approx([y - 0.1, y + 0.1])
        assert target[target > 0.01].tolist() == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_projection_keeps_the_mean_and_gives_the_outer_bins_what_lies_beyond():
    bins = torch.linspace(-5, 5, sac.NUM_BINS)
    probs = torch.randn(20, len(bins)).softmax(1)
    returns = 10 * torch.rand_like(probs) - 5
    returns[0] = bins
    torch.testing.assert_close(sac.project(returns, probs) @ bins, (returns * probs).sum(1))
    beyond = sac.project(torch.tensor([[-9.0, 5, 77]]), torch.tensor([[0.2, 0.3, 0.5]]))
    assert beyond[0].tolist() == pytest.approx([0.2] + [0] * (len(bins) - 2) + [0.8])


@pytest.mark.parametrize(("length", "after_the_end"), [(4, [0, 0, 0]), (99, None)])
def test_three_rewards_are_summed_but_never_past_an_episodes_end(length, after_the_end):
    """Each step earns 1. The episode ends after four: by termination, or else by a reset that no flag marks."""
    agent, envs, _ = build(sac, **toy("Counter", length=length, continuous=True))
    replay = sac.Replay(99, 1, 1)
    replay.add(play(sac, agent, envs, 4))
    envs.reset()
    replay.add(play(sac, agent, envs, 4))
    batch = sac.make_batch(replay.sample(200, 2 * torch.arange(3)[:, None]), 0.5)
    rows = torch.stack([batch.obs[:, 0], batch.next_obs[:, 0], batch.rewards, batch.discounts], 1).unique(dim=0)
    assert rows[:, :3].tolist() == [[0, 3, 1.75], [1, 4, 1.75], [2, 4, 1.5], [3, 4, 1]]
    assert rows[:, 3].tolist() == [0.125, *(after_the_end or [0.125, 0.25, 0.5])]


def test_the_largest_discounted_sum_of_one_episode_is_scaled_to_four():
    rewards = torch.tensor([[-4.0, 1], [-6, 1], [-7, 1]])
    ended = torch.tensor([[0, 0], [1, 0], [0, 0]]).bool()
    rollout = sac.Transitions(None, None, None, rewards, ended, torch.zeros_like(ended))
    scaler = sac.RewardScaler(2, 0.5)
    scaler.update(rollout)
    assert scaler(rollout).rewards.equal(rewards / 2)  # the first env's sums are -4, -8 and -7


def test_a_steady_rewards_value_fits_the_bins_however_short_the_time_limit():
    always = torch.ones(300, 1, dtype=torch.bool)
    rollout = sac.Transitions(None, None, None, torch.ones(300, 1), terminated=~always, truncated=always)
    scaler = sac.RewardScaler(1, 0.9)
    scaler.update(rollout)
    assert scaler(rollout).rewards[0].item() / (1 - 0.9) == pytest.approx(4, rel=1e-4)


@each(OFF_POLICY)
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_every_weight_gets_a_gradient_in_either_precision(script, has_bfloat16, monkeypatch):
    monkeypatch.setattr(common, "CPU_HAS_BFLOAT16", has_bfloat16)
    agent, _ = train(script)
    assert all(x.grad is not None and x.dtype == torch.float32 for x in agent.parameters() if x.requires_grad)


@pytest.mark.parametrize("factor", [2.0**10, 2.0**-10])
def test_the_units_of_the_rewards_change_nothing(factor, monkeypatch):
    plain, _ = train(sac, env_id="Pendulum-v1", update_ratio=1)
    step = common.Envs.step

    def in_other_units(envs, actions):
        obs, rewards, *ends = step(envs, actions)
        return obs, factor * rewards, *ends

    monkeypatch.setattr(common.Envs, "step", in_other_units)
    assert weights(train(sac, env_id="Pendulum-v1", update_ratio=1)[0]).equal(weights(plain))


@soft
def test_the_policy_waits_for_a_new_critic_and_then_learns_at_every_update(script, monkeypatch):
    updates, actor_loss = [], script.actor_loss
    monkeypatch.setattr(
        script, "actor_loss", lambda agent, *x: updates.append(int(agent.critic.updates)) or actor_loss(agent, *x)
    )
    train(script, update_ratio=0.5, critic_warmup=10)
    assert updates == [11, 12, 13, 14, 15, 16]


def test_the_weights_of_a_trained_critics_hidden_units_have_length_one():
    agent, _ = train(sac)
    for network in agent.critic.networks:
        lengths = torch.cat([network[1].weight.norm(dim=1), network[4].weight.norm(dim=1)])
        assert lengths.tolist() == pytest.approx([1] * 16)


@soft
@pytest.mark.parametrize("release", ["release_0_2", "release_0_3"])
def test_an_old_run_resumes_with_its_policy_and_a_new_critic(script, release):
    shutil.copytree(ROOT / "tests/fixtures" / release / name(script), "run")
    old_file = Path("run/checkpoint.pt").read_bytes()
    saved = common.load_checkpoint("run")
    demos = ["--demos", "run/demos.npz"] if script is gail_sac else []
    agent, _ = main(script, "--resume", "run", "--total-timesteps", saved["step"] + 32, "--critic-warmup", 99, *demos)
    assert 0 < agent.critic.updates <= 32 and agent.log_alpha.exp().item() == pytest.approx(script.INIT_ALPHA)
    assert all(x.equal(saved["state"]["agent"][f"actor.{key}"]) for key, x in agent.actor.state_dict().items())
    assert old_file in [path.read_bytes() for path in Path("run").glob("*.pt")]


@soft
def test_the_actors_loss_and_the_temperatures_gradient(script, monkeypatch):
    agent, args = fixed_agent(script, monkeypatch)
    loss, entropy = script.actor_loss(agent, torch.ones(4, 3), args)
    loss.backward()
    assert entropy == 2 and agent.log_alpha.grad == 3  # the entropy is 3 above its target, so α must fall
    assert loss.item() == pytest.approx(0.5 * -2 - 2 + 3 * np.log(0.5))


@soft
def test_either_soft_script_starts_from_the_other(script):
    source, _ = train(script, run_dir="run", save_demos="d.npz")
    other = gail_sac if script is sac else sac
    settings = toy("Spaces", actions="box") | {"init_from": "run", "demos": "d.npz", "seed": 2}
    assert weights(train(other, **settings, critic_warmup=4)[0], True).equal(weights(source, True))
    tuned, _ = train(other, **settings, critic_warmup=2)
    assert not weights(tuned.actor).equal(weights(source.actor))
    assert weights(tuned.obs_stats).equal(weights(source.obs_stats))
    with refused("policy squashed, not planner"):
        train(tdmpc2, **settings)


def test_replayed_steps_are_rewarded_by_the_current_discriminator(monkeypatch):
    discs, errors, update_discriminator = [], [], gail_sac.update_discriminator

    def check(agent, optimizers, batch, args):
        rows = discs[0].encode(batch.obs, batch.actions)
        endings = torch.cat([rows[:, :3], torch.tensor([0, 0, 10]).expand(len(rows), -1)], 1)
        errors.append(batch.rewards - discs[0](rows) - 9 * discs[0](endings) * batch.terminated)
        return {}

    monkeypatch.setattr(gail_sac, "update_discriminator", lambda *x: discs.append(x[0]) or update_discriminator(*x))
    monkeypatch.setattr(gail_sac, "update", check)
    train(gail_sac, gamma=0.9, total_timesteps=64, disc_learning_rate=0.1)
    assert len(errors) == 8 and torch.cat(errors).abs().max() < 1e-4


@pytest.mark.parametrize(("length", "copies"), [(2, 1), (20, 4), (2000, 200)])
def test_both_sides_get_a_copy_of_an_absorbing_state_for_every_five_of_the_experts_steps(length, copies, monkeypatch):
    """Either side's episodes terminate, and the policy's take 4 steps."""
    last = np.arange(2 * length) % length == length - 1
    steps = np.random.default_rng(0).random((2 * length, 1))
    np.savez("d.npz", observations=steps, actions=steps, terminations=last, truncations=np.zeros_like(last))
    sides = []
    monkeypatch.setattr(gail_sac, "update_discriminator", lambda disc, optimizer, *given: sides.append(given) or {})
    env = toy("Counter", length=4, continuous=True)
    train(gail_sac, **env, demos="d.npz", disc_steps=1, disc_batch_size=100_000, total_timesteps=16)
    expert, policy = (int((side[:, -1] == 10).sum()) / 100_000 for side in sides[0][:2])
    assert expert == pytest.approx(copies / length, rel=0.4) and policy == pytest.approx(copies / 4, rel=0.05)


def test_mixup_labels_a_blend_with_the_experts_share_in_it():
    seen = []  # the first value of a row is 1 on the expert's side and 0 on the policy's, so it is a blend's label
    expert, policy = (torch.stack([torch.full([500], side), torch.randn(500)], 1) for side in (1.0, 0.0))
    slope, args = torch.tensor([3.0, 4]), gail_sac.Args(gradient_penalty=0.5)
    loss, _ = gail_sac.discriminator_loss(lambda x: seen.append(x) or x @ slope / 2, expert, policy, args)
    labels, d = seen[-1][:, 0], (seen[-1] @ slope / 2).sigmoid()
    torch.testing.assert_close(loss, 2 * torch.nn.functional.binary_cross_entropy(d, labels) + 0.5 * 2.5**2)
    assert labels.sort().values.tolist() == pytest.approx(np.linspace(0, 1, 500), abs=0.08)


def replayed(monkeypatch, terminations, **settings):
    """(s, a, s', terminated) [rows, 4] of SAC's batches. The expert's observations count from 100, in episodes of 3."""
    obs, last = np.arange(100, 106.0)[:, None], np.arange(6) % 3 == 2
    ends = {"terminations": last & terminations, "truncations": last & ~np.array(terminations)}
    np.savez("d.npz", observations=obs, actions=(obs - 100) / 8, **ends)
    batches = []
    monkeypatch.setattr(gail_sac, "update", lambda agent, optimizers, batch, *_: batches.append(batch) or {})
    env = toy("Counter", length=3, continuous=True)
    train(gail_sac, **env, demos="d.npz", batch_size=40, update_ratio=1, **settings)
    return torch.cat([torch.cat([x.obs, x.actions, x.next_obs, x.terminated[:, None]], 1) for x in batches])


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_a_share_of_each_batch_is_the_experts(share, monkeypatch):
    rows = replayed(monkeypatch, True, expert_share=share)
    assert (rows[:, 0] >= 100).view(32, 40).sum(1).tolist() == [40 * share] * 32


def test_the_experts_replayed_steps_lead_where_they_did_and_never_across_a_reset(monkeypatch):
    rows = replayed(monkeypatch, np.arange(6) < 3, expert_share=1).unique(dim=0)  # the second episode is cut short
    assert rows[:, 0].tolist() == [100, 101, 102, 103, 104] and rows[:, 3].tolist() == [0, 0, 1, 0, 0]
    assert rows[:, 1].tolist() == [0, 0.125, 0.25, 0.375, 0.5]
    assert rows[[0, 1, 3, 4], 2].tolist() == [101, 102, 104, 105]


def test_only_the_kept_steps_of_thinned_episodes_are_replayed(monkeypatch):
    rows = replayed(monkeypatch, True, expert_share=1, demo_subsample=3).unique(dim=0)
    assert len(rows) == 2


def test_demonstrations_with_no_known_outcome_leave_the_whole_batch_to_the_policy():
    yes = np.ones(1, bool)
    demos = common.Demos(
        np.ones((1, 1), "f4"), np.ones((1, 1), "f4"), ~yes, np.array([1]), yes, None, np.ones((0, 1)), []
    )
    agent, envs, args = build(gail_sac, **COUNTER)
    replay = gail_sac.Replay(9, 1, 1)
    replay.add(play(gail_sac, agent, envs, 1))
    batch = gail_sac.mixed_steps(replay, gail_sac.demonstration_steps(demos, "cpu"), args)
    assert batch.obs.tolist() == [[0]] * 8
