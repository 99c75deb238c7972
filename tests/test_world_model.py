"""TD-MPC2's parts: the ensemble, the two codes, sequences, and the planner."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from algos import tdmpc2
from tests.helpers import build, main, play, toy, train, weights


def test_the_ensemble_equals_separate_networks():
    ensemble, x = tdmpc2.make_ensemble(3, 4, 6, 5, dropout=0.5).eval(), torch.randn(7, 4)
    for param in ensemble.parameters():
        nn.init.normal_(param)
    for member in range(3):
        single = tdmpc2.make_mlp(4, 6, 6, 5)
        for own, stacked in zip(single.parameters(), ensemble.parameters(), strict=True):
            own.data = stacked[member].T if own.ndim == 2 else stacked[member, 0]
        torch.testing.assert_close(ensemble(x)[member], single(x))


def test_dropout_follows_the_mode_and_is_on_only_for_the_value_loss():
    ensemble, x = tdmpc2.make_ensemble(2, 4, 6, 5, dropout=0.5), torch.randn(7, 4)
    assert not ensemble.train()(x).equal(ensemble(x)) and ensemble.eval()(x).equal(ensemble(x))
    agent, envs, args = build(tdmpc2)
    batch, modes = play(tdmpc2, agent, envs, 3), []
    for q in (agent.q, agent.q_target):
        q[1].register_forward_hook(lambda dropout, *_: modes.append(dropout.training))
    tdmpc2.model_loss(agent, batch, torch.ones(3, 2), args)
    agent.act(batch.obs[0, :1])
    assert modes == [False, True, False]  # the target, the value loss, the planner


def test_simnorm_is_a_softmax_in_each_group():
    x = torch.randn(3, 16)
    torch.testing.assert_close(tdmpc2.SimNorm()(x), torch.cat([x[:, :8].softmax(1), x[:, 8:].softmax(1)], 1))


@pytest.mark.parametrize(("symlog", "shares"), [(0.25, {2: 0.75, 3: 0.25}), (-1, {1: 1}), (9, {4: 1})])
def test_two_hot_shares_a_number_between_its_nearest_bins(symlog, shares):
    code, logits = tdmpc2.TwoHot(count=5, limit=2), torch.randn(5)
    x = torch.tensor(math.copysign(math.expm1(abs(symlog)), symlog))
    expected = -sum(share * logits.log_softmax(0)[k] for k, share in shares.items())
    torch.testing.assert_close(code.cross_entropy(logits, x), expected)
    exact = torch.tensor([float(shares.get(k, 0)) for k in range(5)]).log()
    torch.testing.assert_close(code.decode(exact), x.clamp(max=math.expm1(2)))


def test_no_sequence_crosses_an_ending_a_restart_or_the_buffers_seam():
    agent, envs, _ = build(tdmpc2, **toy("Counter", length=5, continuous=True))
    replay = tdmpc2.Replay(16, 1, 1)
    replay.add(play(tdmpc2, agent, envs, 7))
    envs.reset()  # as a resume does
    replay.add(play(tdmpc2, agent, envs, 4))  # each env's stored observations are now 3 4, 0 1, 0 1 2 3
    batch = replay.sample(300, 2 * torch.arange(3)[:, None])
    found = {(*obs.tolist(), *w.tolist()) for obs, w in zip(batch.obs[..., 0].T, 3 * tdmpc2.step_weights(batch, 0.5).T)}
    whole, two, one = (1, 0.5, 0.25), (1, 0.5, 0), (1, 0, 0)
    expected = {(3, 4, 0): two, (4, 0, 1): one, (0, 1, 0): two, (1, 0, 1): one, (0, 1, 2): whole, (1, 2, 3): whole}
    assert found == {(*obs, *w) for obs, w in (expected | {(2, 3, 3): two, (3, 3, 4): one}).items()}


def test_a_time_limit_cuts_a_sequence_even_where_the_observation_stays_the_same():
    agent, envs, _ = build(tdmpc2, **toy("Toy", continuous=True), num_envs=1)
    assert (4 * tdmpc2.step_weights(play(tdmpc2, agent, envs, 4), 1)).flatten().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(("terminated", "truncated", "y"), [(0, 1, 5.5), (1, 1, 1), (0, 0, 5.5)])
def test_the_value_target(terminated, truncated, y, monkeypatch):
    agent, envs, args = build(tdmpc2, **toy("Toy", continuous=True), num_envs=1, gamma=0.9)
    ends = {"terminated": torch.tensor([[terminated]]) > 0, "truncated": torch.tensor([[truncated]]) > 0}
    batch, targets = play(tdmpc2, agent, envs, 1)._replace(**ends), []
    monkeypatch.setattr(agent, "two_values", lambda *_, target: torch.tensor([7.0, 5]).view(2, 1, 1))
    monkeypatch.setattr(agent.two_hot, "cross_entropy", lambda logits, x: targets.append(x.item()) or logits[..., 0])
    tdmpc2.model_loss(agent, batch, torch.ones(1, 1), args)
    assert targets == [1, y]


def line_world(cliff):
    """A known model: z moves by the action, and a step earns -10 (a - 0.5)². Past the cliff the episode is over."""
    return SimpleNamespace(
        action_size=1,
        dynamics=lambda pairs: pairs.sum(-1, keepdim=True),
        reward=lambda pairs: -10 * (pairs[..., 1] - 0.5).square(),
        end=lambda z: z - cliff,
        two_hot=SimpleNamespace(decode=lambda x: x),
        two_values=lambda z, actions: torch.tensor([6.0, 10]).view(2, 1, 1).expand(2, *z.shape[:-1]),
        policy=lambda z: tdmpc2.SquashedGaussian(z * 0 - 1, z * 0 - 9),
    )


def test_a_plan_is_worth_its_discounted_rewards_until_it_terminates():
    plans = torch.tensor([[0.0, 1], [0.5, 1], [0, 1]])[:, None, :, None]
    (worth,) = tdmpc2.estimate_returns(line_world(1.5), torch.zeros(1, 1), plans, 0.5)
    assert worth.tolist() == [-2.5 - 0.25 * 2.5 + 0.125 * 8, -2.5 - 0.5 * 2.5]


def test_the_planner_finds_the_best_actions_and_starts_from_its_last_plan(monkeypatch):
    args, z = tdmpc2.Args(plan_iterations=8), torch.zeros(1, 1)
    action, mean = tdmpc2.plan(line_world(9), z, torch.zeros(1, 3, 1), args, False)
    assert [action.item(), *mean.flatten().tolist()] == pytest.approx([0.5] * 4, abs=0.06)
    monkeypatch.setattr(torch, "randn", torch.zeros)  # every sample is now the starting mean
    last_mean = torch.tensor([[[0.1], [0.2], [0.3]]])
    _, mean = tdmpc2.plan(line_world(9), z, last_mean, tdmpc2.Args(plan_iterations=1), False)
    assert mean.flatten().tolist() == pytest.approx([0.2, 0.3, 0])


@pytest.mark.parametrize("sample", [False, True])
def test_each_env_gets_the_plan_for_its_own_state(sample):
    world = line_world(9)
    world.reward = lambda pairs: -10 * pairs.sum(-1).square()  # for coming to 0 and staying there
    starts = torch.tensor([[-0.7], [0.1], [0.6]])
    actions, _ = tdmpc2.plan(world, starts, torch.zeros(3, 3, 1), tdmpc2.Args(plan_iterations=8), sample)
    assert actions.flatten().tolist() == pytest.approx([0.7, -0.1, -0.6], abs=0.2)


def test_the_priors_loss_is_a_weighted_mean_over_all_its_latents(monkeypatch):
    agent, _, args = build(tdmpc2, horizon=2, ent_coef=0)
    monkeypatch.setattr(agent, "two_values", lambda *_: torch.tensor([8.0, 4, 16]).view(1, 3, 1).expand(2, 3, 5))
    step_weights = torch.tensor([[1.0], [0.5]]).expand(2, 5) / 2
    assert tdmpc2.prior_loss(agent, torch.zeros(3, 5, 8), step_weights, args).item() == pytest.approx(-(8 + 2 + 4) / 3)


def test_the_encoder_learns_more_slowly_than_the_rest():
    agent, _, args = build(tdmpc2, learning_rate=1.0)
    optimizers = tdmpc2.make_optimizers(agent)
    tdmpc2.set_learning_rates(optimizers, args.total_timesteps // 2, args)
    rates = {p: group["lr"] for x in optimizers.values() for group in x.param_groups for p in group["params"]}
    assert [rates[net[0].weight] for net in (agent.encoder, agent.dynamics, agent.actor)] == [0.15, 0.5, 0.5]


def test_a_plan_is_forgotten_when_its_episode_ends():
    agent, envs, _ = build(tdmpc2, **toy("Counter", continuous=True))
    state = tdmpc2.collect_rollout(agent, envs, 2, torch.zeros(2, 3, 1), False)[1]
    assert state.all() and not tdmpc2.collect_rollout(agent, envs, 1, state, False)[1].any()


def test_a_new_run_starts_from_the_whole_model_and_the_prior_can_act_alone():
    source, result = train(tdmpc2, run_dir="run")
    assert weights(main(tdmpc2, "--evaluate", "run", "--no-plan")[0]).equal(weights(source))
    assert main(tdmpc2, "--evaluate", "run", "--no-plan")[1]["eval_returns"] != result["eval_returns"]
    started, _ = train(tdmpc2, **toy("Spaces", actions="box"), init_from="run", learning_starts=99, seed=2)
    assert weights(started).equal(weights(source))


def test_the_papers_model_has_five_million_weights_and_flags_override_it(monkeypatch):
    given = []
    monkeypatch.setattr(tdmpc2, "train", given.append)
    monkeypatch.setattr(sys, "argv", ["tdmpc2.py", "--paper", "--batch-size", "7"])
    tdmpc2.main()
    learned = sum(p.numel() for p in tdmpc2.Agent(24, 6, given[0]).parameters() if p.requires_grad)
    assert round(learned / 1e6) == 5 and given[0].batch_size == 7
    assert (given[0].update_ratio, given[0].tau) == (1, 0.01)  # the paper's, and not the defaults
