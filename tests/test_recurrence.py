"""Memory: what it carries, where it is cut, and the hand-over from cloning to reinforcement."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete

from algos import bc_lstm, gail_lstm, ppo, ppo_lstm, trpo_lstm
from plainrl import common
from tests.helpers import (
    RECURRENT,
    batch_of,
    build,
    each,
    no_past,
    play,
    policy_on,
    prepared,
    refused,
    toy,
    train,
    weights,
)

PLAYERS = [ppo_lstm, trpo_lstm, gail_lstm]


@each(PLAYERS)
def test_replay_equals_stepping_and_keeps_episodes_apart(script):
    trunk = script.Trunk((3,), script.Args(hidden_size=8, num_layers=2))
    obs, states = torch.randn(8, 3), torch.randn(8, trunk.state_size)
    starts = torch.tensor([1, 0, 0, 0, 1, 1, 0, 0]).bool()
    stepped, calls = [], []
    for t in range(8):
        state = states[t : t + 1] if starts[t] else stepped[-1][1]
        stepped.append(trunk(obs[t : t + 1], state))
    trunk.rnn.register_forward_hook(lambda *_: calls.append(1))
    h = trunk.replay(obs, states, starts)
    torch.testing.assert_close(h, torch.cat([x for x, _ in stepped]))
    assert len(calls) == 1
    obs[0] += 1
    changed = (trunk.replay(obs, states, starts) != h).any(1)
    assert changed.tolist() == [True] * 4 + [False] * 4


@each(PLAYERS)
@pytest.mark.parametrize("actions", ["box", "multi"])
def test_a_rollout_that_begins_mid_episode_replays_exactly(script, actions):
    agent, envs, args = build(script, **toy("Spaces", actions=actions), num_envs=4, num_layers=2)
    agent.actor[-1].weight.data *= 100
    _, state = script.collect_rollout(agent, envs, 3, no_past(agent, 4))
    rollout, _ = script.collect_rollout(agent, envs, 12, state)
    assert rollout.states[0].any() and rollout.terminated[:-1].any()
    batch = batch_of(script, agent, rollout, args)
    torch.testing.assert_close(policy_on(script, agent, batch).log_prob(batch.actions), batch.log_probs)


@each([ppo_lstm, gail_lstm])
def test_a_minibatch_holds_whole_envs_with_their_steps_in_order(script, monkeypatch):
    agent, envs, args = build(script, **toy("Counter", length=99), num_envs=4, num_steps=3, update_epochs=1)
    for i, env in enumerate(envs.copies):
        env.unwrapped.t = 10 * i
    play(script, agent, envs, 1)
    batch, seen, loss = batch_of(script, agent, play(script, agent, envs, 3), args), [], script.ppo_loss
    monkeypatch.setattr(script, "ppo_loss", lambda *given: seen.append(given[1].obs) or loss(*given))
    script.update(agent, torch.optim.Adam(agent.parameters()), batch, args)
    assert sorted(torch.cat(seen).view(4, 3).tolist()) == [[1, 2, 3], [11, 12, 13], [21, 22, 23], [31, 32, 33]]


def test_one_long_episode_among_short_ones_takes_linear_memory_and_replays_exactly():
    trunk = build(ppo_lstm, num_layers=2)[0].trunk
    read = []
    hook = trunk.rnn.register_forward_hook(lambda _, inputs, __: read.append(inputs[0][..., 0].numel()))
    padded = {}
    for steps in (256, 1024):
        starts = torch.stack([torch.arange(steps) % period == 0 for period in (10, steps, 10, 300)])  # [N, T]
        obs, states = torch.randn(4, steps, 4), torch.randn(4, steps, trunk.state_size)
        read.clear()
        h = trunk.replay(obs.flatten(0, 1), states.flatten(0, 1), starts.flatten()).unflatten(0, (4, steps))
        padded[steps] = sum(read)
    hook.remove()
    assert padded[1024] <= 4 * padded[256]
    state = states[:, 0]
    for t in range(steps):
        expected, state = trunk(obs[:, t], torch.where(starts[:, t, None], states[:, t], state).detach())
        assert torch.allclose(h[:, t], expected, atol=1e-5)


@each(PLAYERS)
def test_a_time_limit_bootstraps_with_the_memory_from_before_the_reset(script):
    agent, envs, args = build(script, **toy("Toy"), num_envs=1, gamma=0.9)
    agent.trunk.obs_stats.mean += 1  # or the inputs, and so the memory, would be near zero
    rollout, state = play(script, agent, envs, 4), no_past(agent, 1)
    assert rollout.truncated[2] and rollout.states[2].any() and not rollout.states[3].any()
    for _ in range(4):  # the episode's three observations, and its final one
        h, state = agent.trunk(torch.zeros(1, 1), state)
    torch.testing.assert_close(batch_of(script, agent, rollout, args).returns[2], 1 + 0.9 * agent.value(h)[0])


@each(RECURRENT)
@pytest.mark.parametrize("memory", [True, False])
def test_the_control_has_no_memory(script, memory):
    agent, obs = build(script, **toy("Spaces", actions="box"), memory=memory)[0], torch.randn(1, 3)
    first, state = agent.act(obs)
    assert agent.act(obs, state)[0].equal(first) != memory


def demos_of(lengths):
    obs = np.random.default_rng(0).normal(size=(sum(lengths), 4)).astype(np.float32)
    kept = np.ones(len(obs), bool)
    return common.Demos(obs, (obs[:, :1] > 0).astype(np.int64), ~kept, np.cumsum(lengths), kept, None, obs[:0], [])


def test_padding_never_enters_the_cloning_loss(monkeypatch):
    monkeypatch.setattr(bc_lstm, "PAST_DROPOUT", 0)
    agent, _, args = build(bc_lstm, ent_coef=0)
    agent.actor[-1].weight.data *= 100
    demos, losses = demos_of([1, 3]), []
    for rows in ([0], [1, 2, 3]):
        state = no_past(agent, 1)
        for row in rows:
            h, state = agent.trunk(torch.tensor(demos.obs[[row]]), state)
            losses.append(-agent.policy(h).log_prob(torch.tensor(demos.actions[[row]])))
    batch = bc_lstm.make_batch(demos, bc_lstm.cut_into_chunks(demos, 64), np.arange(2), "cpu")
    batch.obs[1:, 0], batch.actions[1:, 0] = 1e9, 77
    torch.testing.assert_close(bc_lstm.cloning_loss(agent, batch, no_past(agent, 2), args), torch.cat(losses).mean())


def test_an_epoch_reads_each_chunk_once_in_random_order_and_in_the_state_that_its_episode_gives_it(monkeypatch):
    agent, _, args = build(bc_lstm, num_steps=2, batch_size=1)
    demos = demos_of([5, 1, 8])
    expected = []
    for row, obs in enumerate(torch.tensor(demos.obs)):
        if row in (0, 5, 6):
            state = no_past(agent, 1)
        expected.append(state)
        _, state = agent.trunk(obs[None], state)

    seen, loss = [], bc_lstm.cloning_loss
    monkeypatch.setattr(bc_lstm, "cloning_loss", lambda *given: seen.append(given[1:3]) or loss(*given))
    optimizer = torch.optim.Adam(agent.parameters())
    bc_lstm.train_epoch(agent, optimizer, demos, bc_lstm.cut_into_chunks(demos, 2), args, "cpu")
    chunks = [[demos.obs.tolist().index(obs) for obs in batch.obs[:, 0].tolist()] for batch, _ in seen]
    assert chunks != sorted(chunks) == [[0, 1], [2, 3], [4], [5], [6, 7], [8, 9], [10, 11], [12, 13]]
    for rows, (_, state) in zip(chunks, seen):
        torch.testing.assert_close(state, expected[rows[0]])


def test_a_clone_does_without_all_of_its_past_at_a_few_steps_and_always_has_the_present():
    h = bc_lstm.drop_the_past(torch.ones(100_000, 5), width=2)
    kinds, counts = h.unique(dim=0, return_counts=True)
    assert kinds.tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]
    assert counts[0] / len(h) == pytest.approx(bc_lstm.PAST_DROPOUT, rel=0.1)


@each(RECURRENT)
def test_the_trunk_reads_each_readings_change_within_its_episode_and_no_pixels(script):
    trunk = script.Trunk(((1, 4, 4), 2), script.Args(hidden_size=8))
    state = torch.zeros(1, trunk.state_size)
    changes = []
    for readings in ([3.0, 5], [0, 0], [1, -2]):  # readings of 0 are a past too
        h, state = trunk(torch.cat([torch.rand(1, 16), torch.tensor([readings])], 1), state)
        changes.append(h[0, 8:10].tolist())
    assert np.array(changes) == pytest.approx(np.array([[0, 0], [-3, -5], [1, -2]]))


@each([bc_lstm, gail_lstm])
def test_the_changes_are_scaled_by_the_experts_and_not_by_the_jumps_between_its_episodes(script):
    obs = np.c_[np.repeat([0, 50, 100], 400) + np.tile([0.005, -0.005], 600)].repeat(4, 1)
    np.savez("d.npz", observations=obs, actions=np.arange(1200) % 2, dones=np.arange(1200) % 400 == 399)
    agent, _ = train(script, demos="d.npz", epochs=0)
    assert agent.trunk.change.stats.std().tolist() == pytest.approx([0.01] * 4, rel=0.02)


@each([ppo_lstm, trpo_lstm])
def test_the_changes_are_scaled_by_the_policys_own_and_not_by_the_jumps_of_resets(script):
    agent, _ = train(script, **toy("Counter", length=3))  # it counts up by 1
    assert agent.trunk.change.stats.mean.item() == pytest.approx(1)


@each(PLAYERS)
@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_a_clone_is_handed_over_exactly_and_back(script, actions):
    env = toy("Spaces", actions=actions)
    sigma = {"init_log_std": -1} if actions == "box" else {}  # or PPO might raise it
    clone, cloned = train(bc_lstm, **env, **sigma, run_dir="clone")
    agent, result = train(script, **env, **sigma, init_from="clone", run_dir="tuned", total_timesteps=0)
    assert result["eval_returns"] == cloned["eval_returns"]
    again, _ = train(bc_lstm, **env, init_from="tuned", epochs=0)
    assert weights(clone, True).equal(weights(agent, True)) and weights(clone, True).equal(weights(again, True))


@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        (ppo, {}, "policy feed-forward, not recurrent"),
        (bc_lstm, {"hidden_size": 4}, "--hidden-size 4, not 8"),
        (ppo_lstm, {"num_layers": 2}, "--num-layers 2, not 1"),
        (ppo_lstm, {"env_id": "Acrobot-v1"}, r"observations .*\[6\].*, not .*\[4\]"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(source, settings, reason):
    train(source, **settings, run_dir="run")
    with refused(reason):
        train(ppo_lstm, init_from="run")


def test_recurrent_trpo_switches_cudnn_off_for_its_graph():
    agent, envs, args = build(trpo_lstm)
    batch, enabled = trpo_lstm.make_batch(agent, play(trpo_lstm, agent, envs, 8), args), []
    agent.trunk.rnn.register_forward_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
    trpo_lstm.update_policy(agent, batch, args, 0.01)
    assert enabled and not any(enabled) and torch.backends.cudnn.enabled


def test_the_policy_reads_all_of_the_experts_steps_in_order_with_its_own_memory():
    agent, _, args = build(gail_lstm, num_envs=2, num_steps=4)
    demos = demos_of([3, 4, 7])  # the second reader begins at the third episode
    expected = []
    for row, obs in enumerate(torch.tensor(demos.obs)):
        if row in (0, 3, 7):
            state = no_past(agent, 1)
        h, state = agent.trunk(obs[None], state)
        expected.append(h[0])

    state = no_past(agent, 2)
    for iteration, rows in enumerate([[0, 1, 2, 3, 7, 8, 9, 10], [4, 5, 6, 7, 11, 12, 13, 0]]):
        watched, state = gail_lstm.watch_expert(agent, demos, gail_lstm.expert_rows(demos, iteration, args), state)
        assert watched.actions.tolist() == demos.actions[rows].tolist()
        replayed = agent.trunk.replay(watched.obs, watched.states, watched.starts)
        torch.testing.assert_close(replayed, torch.stack(expected)[rows])


def test_the_cloning_term_is_over_the_kept_steps_and_teaches_the_memory():
    agent, batch, _ = prepared(gail_lstm)
    kept = torch.arange(16) % 4 == 3
    loss = gail_lstm.cloning_loss(agent, batch._replace(expert_kept=kept))
    torch.testing.assert_close(loss, -batch.log_probs[kept].mean())  # here the expert's steps are the policy's own
    loss.backward()
    assert agent.trunk.rnn.weight_hh_l0.grad.any()
    assert gail_lstm.cloning_loss(agent, batch._replace(expert_kept=kept & False)) == 0


def test_thinning_the_experts_steps_does_not_add_weight_to_its_terminations():
    agent, _, args = build(gail_lstm, num_envs=2, num_steps=20, memory=False)
    demos = demos_of([10] * 4)._replace(kept=np.arange(40) % 5 == 0, terminated=np.arange(40) % 10 == 9)
    watched, _ = gail_lstm.watch_expert(agent, demos, gail_lstm.expert_rows(demos, 0, args), no_past(agent, 2))
    disc = gail_lstm.Discriminator((4,), MultiDiscrete([2]), args)
    is_absorbing = gail_lstm.expert_data(agent, disc, demos, watched, args)[:, -1] > 0
    assert is_absorbing.long().bincount().tolist() == [40, 4]


@pytest.mark.parametrize("memory", [True, False])
def test_the_discriminator_reads_the_memory_and_does_not_train_it(memory):
    agent, _ = train(gail_lstm, memory=memory)
    args = build(gail_lstm, memory=memory)[2]
    obs = torch.randn(1, 4).expand(2, -1)
    states = gail_lstm.with_memory(agent, obs, torch.randn(2, agent.trunk.state_size), args)
    f = agent.discriminator(agent.discriminator.encode(states, torch.zeros(2, 1, dtype=int)))
    assert torch.allclose(f[0], f[1]) != memory and not states.requires_grad
