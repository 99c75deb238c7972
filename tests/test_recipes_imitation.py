"""The imitation recipes of docs/recipes.md, taken from the page itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch.distributions import Normal, kl_divergence

from algos import gail
from benchmarks import scripted
from benchmarks.patching import patched_module
from plainrl import common
from tests.helpers import curve, flags, main, train, weights
from tests.test_imitation import rewards
from tests.test_recipes import block, example, flags_of

CELLS = 6
RING = {"env_id": f"{__name__}:Ring-v0"}
BRISK = {"num_envs": 16, "num_steps": 32, "num_minibatches": 2, "update_epochs": 4, "learning_rate": 3e-3}
BRISK |= {"hidden_size": 64, "disc_steps": 8, "eval_episodes": 10, "eval_greedy": True, "bc_coef": 0}
ON_GAIL = ["States alone", "AIRL", "VAIL"]


class Ring(gym.Env):
    """Step back, stay or step on, round a ring from a random cell. The return is the distance gone forwards."""

    observation_space = Discrete(CELLS)
    action_space = Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.np_random.integers(CELLS)
        return self.cell, {}

    def step(self, action):
        self.cell = (self.cell + action) % CELLS
        return self.cell, float(action), False, False, {}


gym.register("Ring-v0", Ring, max_episode_steps=CELLS)


def changed(title):
    return patched_module("gail", block(title, "diff"))


def ring_steps(expert, episodes):
    env = common.make_env(common.RunArgs(**RING))
    return [step for seed in range(episodes) for step in common.play_episode(expert, env, seed, CELLS)]


@pytest.mark.parametrize("direction", [-1, 1])
def test_states_alone_give_the_direction_though_the_actions_are_wrong(direction):
    """Both experts visit every cell equally often, so only s' tells them apart."""
    steps = [step._replace(action=-direction) for step in ring_steps(lambda _: direction, 10)]
    common.write_steps("d.npz", steps, RING["env_id"])
    settings = BRISK | {"num_steps": 8, "gamma": 0.5, "disc_steps": 4, "disc_learning_rate": 1e-2}
    _, result = train(changed("States alone"), **RING, **settings, demos="d.npz", total_timesteps=2560)
    assert result["eval_returns"] == [direction * CELLS] * 10


def test_states_alone_ignore_the_actions_and_pair_no_step_with_another_episode():
    scripted.record("swing", "swing.npz")
    recorded = dict(np.load("swing.npz"))
    np.savez("states.npz", **recorded | {"actions": 0 * recorded["actions"]})
    task = {"env_id": "MountainCar-v0"}
    right, filler = (train(changed("States alone"), **task, demos=file)[0] for file in ("swing.npz", "states.npz"))
    assert weights(right).equal(weights(filler))
    data = np.load("swing.npz")
    changes = np.diff(data["observations"], axis=0)[~data["terminations"][:-1]]
    changes = np.vstack([changes, data["final_observations"] - data["observations"][data["terminations"]]])
    script = changed("States alone")
    assert train(script, **task, demos="states.npz")[0].discriminator.stats.var[2:].numpy() == pytest.approx(
        changes.var(0), rel=1e-3
    )


def test_airl_scores_a_step_and_an_ending_by_the_formula():
    script = changed("AIRL")
    args = script.Args(gamma=0.9, hidden_size=8, init_log_std=0)
    agent = script.Agent((2,), Box(-1, 1, (1,)), args)
    disc = script.ShapedDiscriminator(agent, 2, args)
    obs, next_obs = torch.randn(2, 2, 2)
    actions = torch.randn(2, 1)
    terminated = torch.tensor([False, True])
    rows = disc.encode(torch.cat([obs, next_obs, terminated[:, None]], 1), actions)
    found = rewards(script, disc, rows, terminated, args)

    def f(state, next_state):
        return (disc.g(state) + 0.9 * disc.h(next_state) - disc.h(state)).item()

    first, last, second = (torch.cat([x, torch.zeros(1)]) for x in (obs[0], obs[1], next_obs[0]))
    end = torch.tensor([0.0, 0.0, 10.0])
    log_probs = Normal(agent.actor(obs), 1).log_prob(actions).flatten().tolist()
    ever_after = sum(0.9**t for t in range(1, 300)) * f(end, end)
    expected = [f(first, second) - log_probs[0], f(last, end) - log_probs[1] + ever_after]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


def test_airl_keeps_terminations_without_a_final_observation_but_no_such_truncation(monkeypatch):
    script = changed("AIRL")
    seen = []
    update = script.update_discriminator
    monkeypatch.setattr(script, "update_discriminator", lambda *given: seen.append(given[2]) or update(*given))
    ends = {"terminations": [0, 1, 0, 0], "truncations": [0, 0, 0, 1]}
    np.savez("d.npz", observations=np.arange(16).reshape(4, 4) / 100, actions=[0, 1, 0, 1], **ends)
    train(script, demos="d.npz", num_steps=40, total_timesteps=160)
    first, second = seen
    flags = first[:, [0, 9, 11]].unique(dim=0)[:, 1:]  # by state, the flags of s' and of an absorbing sample
    assert sorted(flags.tolist()) == [[0, 0], [0, 0], [0, 10], [10, 0]]
    assert not first[:, -2].unique().equal(second[:, -2].unique())  # log π follows the policy


def soft_optimal(rewards, gamma):
    """π(a|s) [CELLS, 3] on the ring, by soft value iteration."""
    successors = (np.arange(CELLS)[:, None] + [-1, 0, 1]) % CELLS
    values = np.zeros(CELLS)
    for _ in range(500):
        q = rewards[:, None] + gamma * values[successors]
        values = np.logaddexp.reduce(q, 1)
    return np.exp(q - values[:, None])


@pytest.mark.slow
def test_airl_recovers_the_reward_and_the_policy_of_a_soft_optimal_expert():
    rewards = np.array([0, 1, -1, 0.5, -0.5, 0])
    expert = soft_optimal(rewards, gamma=0.9)
    rng = np.random.default_rng(0)
    common.write_steps("d.npz", ring_steps(lambda cell: rng.choice(3, p=expert[cell]) - 1, 1000), RING["env_id"])
    settings = BRISK | {"gamma": 0.9, "gradient_penalty": 0, "total_timesteps": 20_000}
    agent, _ = train(changed("AIRL"), **RING, **settings, demos="d.npz")
    disc = agent.discriminator
    cells = torch.eye(CELLS)
    with torch.no_grad():
        g = disc.g(disc.state(cells)).flatten().numpy()
        policy = agent.policy(cells).log_p.exp()[:, 0].numpy()
    assert np.corrcoef(g, rewards)[0, 1] > 0.9
    assert 0.5 < g.std() / rewards.std() < 1.5
    assert policy == pytest.approx(expert, abs=0.1)


def bottleneck(**settings):
    """VAIL's script, settings and discriminator, and two sides that are easy to tell apart."""
    script = changed("VAIL")
    args = script.Args(hidden_size=16, code_size=4, gradient_penalty=0, disc_batch_size=64, **settings)
    disc = script.Discriminator((2,), MultiDiscrete([2]), args)
    return script, args, disc, torch.randn(64, 5) + 1, torch.randn(64, 5) - 1


def test_vail_samples_its_code_for_the_loss_and_takes_the_mean_for_the_reward():
    script, args, disc, expert, policy = bottleneck()
    torch.nn.init.normal_(disc.encoder[-1].weight, std=0.2)
    mean, log_std = disc.encoder(torch.cat([expert, policy])).chunk(2, 1)
    kl = kl_divergence(Normal(mean, log_std.exp()), Normal(0, 1)).sum(1).mean()
    disc.beta.fill_(3)
    loss, stats = script.discriminator_loss(disc, expert, policy, args)
    assert (loss - stats["discriminator_loss"]).item() == pytest.approx(3 * (kl.item() - 0.5), rel=1e-4)
    logits, _ = disc.sample(expert[:1].expand(4000, -1))
    assert logits.std().item() == pytest.approx((disc.head.weight * log_std[0].exp()).norm().item(), rel=0.1)
    assert disc(expert).allclose(disc.head(mean[:64]).flatten(), atol=1e-5)


@pytest.mark.parametrize("limit", [0.2, 1000])
def test_vail_holds_the_information_to_its_limit_and_beta_at_zero_below_it(limit):
    script, args, disc, expert, policy = bottleneck(
        max_information=limit, beta_learning_rate=0.05, disc_steps=400, disc_learning_rate=1e-2
    )
    script.update_discriminator(disc, torch.optim.Adam(disc.parameters()), expert, policy, args)
    kl = disc.sample(torch.cat([expert, policy]))[1].mean().item()
    if limit == 1000:
        assert disc.beta == 0
        assert kl > 2
    else:
        assert kl == pytest.approx(limit, abs=0.1)


def test_vail_resumes_with_its_beta():
    script = changed("VAIL")
    agent, _ = main(script, *flags(gail), "--run-dir=run", "--max-information=0", "--beta-learning-rate=1")
    beta = agent.discriminator.beta.item()
    assert beta > 0
    agent, _ = main(script, "--resume=run", "--total-timesteps=64", "--beta-learning-rate=0", "--run-dir=more")
    assert agent.discriminator.beta.item() == beta
    assert curve("more", "losses/beta")[-1] == (64, beta)


@pytest.mark.parametrize("title", ON_GAIL)
def test_the_flags_on_the_page_exist(title):
    common.parse(changed(title).Args, {}, flags_of(title))


@pytest.mark.slow
@pytest.mark.parametrize("title", ON_GAIL)
@pytest.mark.parametrize(
    ("expert", "steps", "shortest", "longest"), [("fall", 16_000, 8, 11), ("balance", 20_000, 100, 500)]
)
def test_episodes_end_as_the_experts_do(title, expert, steps, shortest, longest):
    """One scripted expert drops the pole in 9 steps, and one never does. A random policy takes 22."""
    scripted.record(expert, "d.npz")
    _, result = train(changed(title), **BRISK, demos="d.npz", total_timesteps=steps)
    assert shortest <= np.mean(result["eval_lengths"]) <= longest


def test_dagger_keeps_old_steps_and_labels_the_learners_states():
    recipe = example("DAgger")
    recipe.dagger("run", rounds=2, episodes=1, epochs=1, eval_episodes=0)
    first, both = np.load("run/0.npz"), np.load("run/1.npz")
    assert np.array_equal(both["observations"][:200], first["observations"])
    assert np.array_equal(both["actions"], [recipe.expert(observation) for observation in both["observations"]])
    assert first["rewards"][-50:].mean() > -0.1  # the expert holds the pendulum up
    assert both["rewards"][-50:].mean() < -1  # a learner of one epoch does not


@pytest.mark.slow
def test_dagger_beats_cloning_from_its_first_demonstrations():
    results = example("DAgger").dagger("run", rounds=8, eval_episodes=20)
    cloned, *_, last = (np.mean(result["eval_returns"]) for result in results)
    assert last > -450  # the scripted expert scores about -150, and doing nothing -1200
    assert last > cloned + 200
