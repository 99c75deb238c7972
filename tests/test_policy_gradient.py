"""Distributions, losses and updates, against torch.distributions and against each other."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import distributions

from algos import a2c, bc_lstm, gail, gail_lstm, ppo, ppo_lstm
from plainrl import common
from tests.helpers import ON_POLICY, build, curve, each, having, no_past, policy_on, prepared, toy, train, weights


def pair(script, kind):
    """One of our distributions, and torch's with the same parameters."""
    if kind == "Gaussian":
        mean, log_std = torch.randn(5, 3), torch.randn(3) / 2
        return script.Gaussian(mean, log_std), distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)
    logits = torch.randn(5, 3, 4)
    logits[:, 0, 3] = -1e9
    reference = distributions.Independent(distributions.Categorical(logits=logits), 1)
    return script.Categorical(logits.log_softmax(-1)), reference


@having("Gaussian")
@pytest.mark.parametrize("kind", ["Gaussian", "Categorical"])
def test_distributions_match_torch(script, kind):
    ours, reference = pair(script, kind)
    actions = reference.sample()
    torch.testing.assert_close(ours.log_prob(actions), reference.log_prob(actions))
    if hasattr(ours, "entropy"):
        torch.testing.assert_close(ours.entropy(), reference.entropy())
    torch.testing.assert_close(ours.mode(), reference.mode)
    if hasattr(ours, "kl"):
        other, other_reference = pair(script, kind)
        torch.testing.assert_close(ours.kl(other), distributions.kl_divergence(reference, other_reference))


@having("Gaussian")
def test_samples_follow_the_distribution(script):
    p = torch.tensor([0.6, 0.3, 0.1, 0.0])
    counts = script.Categorical(p.log().expand(20_000, 1, 4)).sample().flatten().bincount(minlength=4)
    torch.testing.assert_close(counts / 20_000, p, atol=0.015, rtol=0)
    samples = script.Gaussian(torch.full((20_000, 1), 3.0), torch.tensor([2.0]).log()).sample()
    assert [samples.mean().item(), samples.std().item()] == pytest.approx([3, 2], abs=0.05)


def test_running_statistics_equal_those_of_all_the_data():
    data, stats = torch.randn(1000, 3) * 0.1 + 100, common.RunningMeanStd((3,))
    for part in data.split([1, 499, 500]):
        stats.update(part)
    torch.testing.assert_close(stats.mean, data.mean(0))
    torch.testing.assert_close(stats.var, data.var(0, correction=0), rtol=1e-3, atol=0)


@each(ON_POLICY)
def test_the_first_ratio_is_one_even_when_actions_are_clipped(script):
    agent, batch, _ = prepared(script, **toy("Spaces", actions="narrow"), init_log_std=0)
    assert batch.actions.abs().max() > 1  # out of bounds, and the env checks what it receives
    ratio = (policy_on(script, agent, batch).log_prob(batch.actions) - batch.log_probs).exp()
    torch.testing.assert_close(ratio, torch.ones_like(ratio), atol=1e-5, rtol=0)


def test_at_a_bound_the_env_gets_a_smaller_action_with_noise_than_without():
    pi = ppo.Gaussian(torch.ones(20_000, 1), torch.tensor([0.4]).log())
    with common.make_env(common.RunArgs("Pendulum-v1")) as edge:  # its torque is at most 2
        assert edge.to_env(pi.mode().numpy()).mean() == 2
        assert edge.to_env(pi.sample().numpy()).mean() == pytest.approx(
            2 * (1 - 0.4 / math.sqrt(2 * math.pi)), abs=0.02
        )


@having("ppo_loss")
def test_statistics_hold_still_through_a_rollout_and_its_update(script):
    train(script, **toy("Spaces", obs="near_100", actions="box"), update_epochs=1, num_minibatches=1, run_dir="run")
    assert all(abs(kl) < 1e-7 for _, kl in curve("run", "losses/approx_kl"))


@having("ppo_loss")
def test_the_objective_is_clipped_only_where_that_is_worse(script):
    agent, batch, args = prepared(script, num_steps=2, clip_coef=0.2, bc_coef=0)
    ratios, advantages = torch.tensor([2, 2, 0.5, 0.5]), torch.tensor([1.0, -1, 1, -1])
    batch = batch._replace(log_probs=batch.log_probs - ratios.log(), advantages=advantages)
    _, stats = script.ppo_loss(agent, batch, args)
    assert stats["policy_loss"].item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4, abs=1e-5)
    assert stats["clipfrac"] == 1


@having("ppo_loss")
def test_target_kl_ends_the_epochs(script):
    agent, batch, args = prepared(script, update_epochs=5, target_kl=1e-9)
    optimizer = torch.optim.Adam(agent.parameters(), 0.1)
    script.update(agent, optimizer, batch, args)
    assert optimizer.state[agent.actor[-1].bias]["step"] <= args.num_minibatches


@pytest.mark.parametrize("actions", ["box", "multi"])
def test_a2c_takes_ppos_first_full_batch_gradient(actions):
    agent, batch, args = prepared(ppo, **toy("Spaces", actions=actions), ent_coef=0.1)
    ours = torch.autograd.grad(a2c.a2c_loss(agent, batch, a2c.Args(ent_coef=0.1))[0], list(agent.parameters()))
    torch.testing.assert_close(ours, torch.autograd.grad(ppo.ppo_loss(agent, batch, args)[0], agent.parameters()))


@each([a2c, ppo])
@pytest.mark.parametrize(("actions", "excess"), [("box", 2), ("unbounded", 0), ("half_bounded", 0)])
def test_only_the_part_of_a_mean_that_is_out_of_bounds_is_penalised(script, actions, excess):
    agent, batch, args = prepared(script, **toy("Spaces", actions=actions))
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data = torch.tensor([0.9, -3])
    batch.advantages.zero_()
    loss = a2c.a2c_loss if script is a2c else ppo.ppo_loss
    assert loss(agent, batch, args)[1]["policy_loss"].item() == pytest.approx(0.1 * excess**2)


@pytest.mark.parametrize("scripts", [(ppo, gail), (ppo_lstm, gail_lstm)], ids=["feed-forward", "recurrent"])
def test_gail_updates_its_policy_as_ppo_does(scripts, monkeypatch):
    monkeypatch.setattr(scripts[0], "BOUND_COEF", 0)  # gail.py has no such penalty
    agent, batch, args = prepared(scripts[1], **toy("Spaces", actions="box"), bc_coef=0)
    agent.bounds = torch.tensor([-1, 1])
    agents = [copy.deepcopy(agent) for _ in scripts]
    for script, learner in zip(scripts, agents):
        torch.manual_seed(1)
        own = script.Batch(*batch[: len(script.Batch._fields)])  # gail.py's also holds steps to clone
        script.update(learner, torch.optim.Adam(learner.parameters()), own, args)
    assert weights(agents[0]).equal(weights(agents[1])) and not weights(agents[0]).equal(weights(agent))


@each(ON_POLICY)
@pytest.mark.parametrize(("size", "minibatches"), [(65, 64), (65, 2), (1, 8)])
def test_odd_batches_give_finite_weights(script, size, minibatches):
    agent, _ = train(script, num_envs=1, num_steps=size, num_minibatches=minibatches, total_timesteps=size)
    assert weights(agent).isfinite().all()


@each([*ON_POLICY, bc_lstm])
def test_the_entropy_bonus_rewards_a_wider_policy(script):
    env = toy("Spaces", actions="box") | {"init_log_std": 0}
    agent, batch, args = build(script, **env) if script is bc_lstm else prepared(script, **env)

    def loss(weight):
        given = dataclasses.replace(args, ent_coef=weight)
        torch.manual_seed(0)
        if script is bc_lstm:
            chunk = script.Batch(torch.ones(1, 1, 3), torch.ones(1, 1, 2), torch.ones(1, 1, dtype=bool))
            return script.cloning_loss(agent, chunk, no_past(agent, 1), given)
        if hasattr(script, "surrogate"):
            return -script.surrogate(agent, policy_on(script, agent, batch), batch, given)
        return (script.a2c_loss if script is a2c else script.ppo_loss)(agent, batch, given)[0]

    entropy = math.log(2 * math.pi * math.e)  # of two unit normals
    assert (loss(0.5) - loss(0)).item() == pytest.approx(-0.5 * entropy, abs=1e-4)


@having("ppo_loss")
def test_approx_kl_estimates_the_divergence_from_the_old_policy(script):
    agent, batch, args = prepared(script, **toy("Toy", continuous=True), num_steps=2000, init_log_std=0)
    agent.actor[-1].bias.data += 0.5
    assert script.ppo_loss(agent, batch, args)[1]["approx_kl"].item() == pytest.approx(0.5**2 / 2, abs=0.02)


@each(ON_POLICY)
def test_advantages_are_standardised_and_the_critics_targets_are_not(script):
    _, batch, _ = prepared(script, **toy("Spaces", actions="lopsided"))
    raw = (batch.returns - batch.values).numpy()
    expected = (raw - raw.mean()) / raw.std()
    assert batch.advantages.numpy() == pytest.approx(expected, abs=1e-3) and raw.std() > 10


@each([ppo, gail])
def test_the_critic_has_its_own_step_size_and_both_fall_in_the_second_half(script, monkeypatch):
    seen = []

    def update(agent, optimizer, *_):
        rate_of = {param: group["lr"] for group in optimizer.param_groups for param in group["params"]}
        assert len(rate_of) == len(list(agent.parameters()))
        seen.append([rate_of[param] for param in (agent.log_std, agent.actor[0].weight, agent.critic[0].weight)])
        return {}

    monkeypatch.setattr(script, "update", update)
    train(script, **toy("Counter", continuous=True), total_timesteps=128, learning_rate=0.1, critic_learning_rate=0.7)
    assert np.array(seen) == pytest.approx(np.outer([1, 1, 1, 1, 1, 0.75, 0.5, 0.25], [0.1, 0.1, 0.7]))


@each([ppo, gail])
def test_the_policys_and_the_critics_gradients_are_clipped_apart(script):
    agent, batch, args = prepared(script, max_grad_norm=1e-3)
    script.update(agent, script.make_optimizer(agent), batch, args)
    for network in (agent.actor, agent.critic):
        length = torch.cat([param.grad.flatten() for param in network.parameters()]).norm()
        assert length.item() == pytest.approx(1e-3, rel=0.01)
