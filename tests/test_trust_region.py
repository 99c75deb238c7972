"""TRPO's parts, against explicit linear algebra."""

import numpy as np
import pytest
import torch

from algos import trpo, trpo_lstm
from tests.helpers import curve, each, policy_on, prepared, toy, train, weights

pytestmark = each([trpo, trpo_lstm])


@pytest.mark.parametrize("actions", ["box", "discrete", "multi", "binary"])
def test_both_fisher_products_equal_the_explicit_hessians(script, actions):
    agent, batch, _ = prepared(script, **toy("Spaces", actions=actions), hidden_size=3, num_steps=4)
    params = [p for key, p in agent.named_parameters() if not key.startswith("critic")]
    pi = policy_on(script, agent, batch)

    def reference(*fields):
        if actions == "box":
            return torch.distributions.Normal(fields[0], fields[1].exp())
        return torch.distributions.Categorical(logits=fields[0])

    kl = torch.distributions.kl_divergence(reference(*(x.detach() for x in pi)), reference(*pi)).sum(-1).mean()
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(kl, params, create_graph=True)])
    assert abs(kl) < 1e-6 and gradient.abs().max() < 1e-3
    rows = [torch.autograd.grad(g, params, retain_graph=True, materialize_grads=True) for g in gradient]
    hessian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    for fisher in (script.fisher_by_kl, script.fisher_by_matrix):
        product = fisher(pi, params)
        for v in torch.randn(3, len(hessian)):
            torch.testing.assert_close(product(v), hessian @ v, atol=1e-4, rtol=1e-3)


def test_the_ratios_gradient_is_the_policy_gradient(script):
    agent, batch, args = prepared(script)
    pi = policy_on(script, agent, batch)
    args.ent_coef = 0
    objective = script.surrogate(agent, pi, batch, args)
    plain = (pi.log_prob(batch.actions) * batch.advantages).mean()
    ours, expected = (torch.autograd.grad(x, agent.actor[-1].weight, retain_graph=True)[0] for x in (objective, plain))
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(ours, expected)


def test_conjugate_gradient_equals_a_dense_solve(script):
    root, g = torch.randn(8, 8, dtype=torch.float64), torch.randn(8, dtype=torch.float64)
    matrix = root @ root.T + 0.1 * torch.eye(8)
    solved = script.conjugate_gradient(lambda v: matrix @ v, g, 50)
    torch.testing.assert_close(solved, torch.linalg.solve(matrix, g), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fisher", ["matrix", "kl"])
@pytest.mark.parametrize("actions", ["box", "multi"])
@pytest.mark.parametrize("max_kl", [0.01, 2.0])
def test_an_accepted_step_is_within_the_bound_and_no_worse(script, fisher, actions, max_kl, monkeypatch):
    agent, batch, args = prepared(script, **toy("Spaces", actions=actions), fisher=fisher, num_steps=32)
    args.ent_coef = 0
    monkeypatch.setattr(script, "BOUND_COEF", 0)
    old, critic = script.frozen(policy_on(script, agent, batch)), weights(agent.critic)
    stats = script.update_policy(agent, batch, args, max_kl)
    new = policy_on(script, agent, batch)
    gain = (((new.log_prob(batch.actions) - batch.log_probs).exp() - 1) * batch.advantages).mean().item()
    assert max_kl / 20 < old.kl(new).mean().item() == pytest.approx(stats["losses/kl"], rel=1e-3)
    assert stats["losses/kl"] <= max_kl
    assert 0 < gain == pytest.approx(stats["losses/actual_improvement"], abs=1e-4)
    assert weights(agent.critic).equal(critic)


@pytest.mark.parametrize("fault", ["too far", "worse", "zero advantages", "negative curvature"])
def test_without_a_good_step_the_weights_stay_exactly(script, fault, monkeypatch):
    agent, batch, args = prepared(script, **toy("Spaces", actions="box"), cg_damping=0, ent_coef=0)
    monkeypatch.setattr(script, "MAX_BACKTRACKS", 3)
    solve = script.conjugate_gradient
    if fault == "too far":  # the curvature is underrated, so every candidate overshoots the KL
        monkeypatch.setattr(script, "fisher_by_matrix", lambda *_: lambda v: 1e-3 * v)
    elif fault == "worse":
        monkeypatch.setattr(script, "conjugate_gradient", lambda *given: -solve(*given))
    elif fault == "zero advantages":
        batch.advantages.zero_()
    else:
        monkeypatch.setattr(script, "fisher_by_matrix", lambda *_: lambda v: -v)
    before = weights(agent)
    assert script.update_policy(agent, batch, args, 1e-4)["losses/kl"] == 0
    assert weights(agent).equal(before)


def test_fitting_the_critic_leaves_the_policy(script):
    agent, batch, args = prepared(script)
    policy, error = weights(agent, policy_only=True), (batch.values - batch.returns).square().mean() / 2
    args.update_epochs, args.num_minibatches = 20, 1
    stats = script.update_critic(agent, torch.optim.Adam(agent.parameters(), 0.03), batch, args)
    assert stats["losses/value_loss"] < error / 2 and weights(agent, policy_only=True).equal(policy)


@pytest.mark.parametrize("fisher", ["matrix", "kl"])
def test_the_first_step_tried_reaches_the_edge_of_the_trust_region(script, fisher):
    agent, batch, args = prepared(script, **toy("Spaces", actions="box"), fisher=fisher, num_steps=64, cg_damping=1e-3)
    stats = script.update_policy(agent, batch, args, 1e-4)
    shrunk = script.BACKTRACK_COEF ** (2 * stats["losses/backtracks"])  # the KL is quadratic in so small a step
    assert stats["losses/kl"] == pytest.approx(1e-4 * shrunk, rel=0.3)


def test_only_the_part_of_a_mean_that_is_out_of_bounds_is_penalised_and_a_step_shrinks_it(script):
    if script is not trpo:
        pytest.skip("only trpo.py has this penalty")
    for actions, excess in [("unbounded", 0), ("box", 2)]:
        agent, batch, args = prepared(trpo, **toy("Spaces", actions=actions), ent_coef=0)
        agent.actor[-1].weight.data.zero_()
        agent.actor[-1].bias.data = torch.tensor([0.9, -3])
        batch.advantages.zero_()
        assert trpo.surrogate(agent, agent.policy(batch.obs), batch, args).item() == pytest.approx(-0.1 * excess**2)
    trpo.update_policy(agent, batch, args, 0.01)
    inside, outside = agent.policy(batch.obs).mean.mean(0).tolist()
    assert inside == pytest.approx(0.9) and outside > -2.99


def test_the_trust_region_and_the_critics_learning_rate_fall_in_the_second_half(script, monkeypatch):
    regions = []
    monkeypatch.setattr(script, "update_policy", lambda *given: regions.append(given[-1]) or {})
    train(script, total_timesteps=128, learning_rate=0.7, max_kl=0.1, run_dir="run")
    rates = [rate for _, rate in curve("run", "charts/learning_rate")]
    assert np.c_[rates, regions] == pytest.approx(np.outer([1, 1, 1, 1, 1, 0.75, 0.5, 0.25], [0.7, 0.1]))
