"""What an env says is read as it was meant, or else refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from algos import bc, bc_flow, bc_lstm, ppo
from plainrl import common
from tests.envs import Counter, Toy
from tests.helpers import each, flags, main, refused, shell, toy, train
from tools.policy import load_policy
from tools.record import record


def register(monkeypatch, make, **options):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", make, **options))
    return "Mine-v0"


@pytest.mark.parametrize("wrap", [lambda x: (x,), lambda x: [x], lambda x: np.array([x]), int])
def test_a_flag_in_a_list_means_what_it_holds(wrap, monkeypatch):
    class Wrapped(Counter):
        def step(self, action):
            obs, reward, terminated, truncated, _ = super().step(action)
            return obs, reward, wrap(terminated), wrap(truncated), {"is_success": wrap(False)}

    _, result = train(ppo, env_id=register(monkeypatch, Wrapped))
    assert (result["eval_lengths"], result["eval_successes"]) == ([3, 3], [False, False])


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (Discrete(3), -1),
        (Discrete(3, start=1), 0),
        (MultiDiscrete([2, 3]), np.array([2, 0])),
        (Dict(a=Discrete(3)), {"a": 3}),
    ],
    ids=str,
)
def test_an_option_outside_its_space_is_refused_by_its_value(space, obs, monkeypatch):
    env = type("Outside", (Toy,), {"observation_space": space, "observe": lambda _: obs})
    with refused(r"gave the observation (-1|0|\[2 0\]|3), which is not in"):
        train(ppo, env_id=register(monkeypatch, env))


@pytest.mark.parametrize(
    ("offset", "step", "notes"), [(1e8, 1, 1), (1e3, 1e-5, 1), (1e8, 1e6, 0), (1e8, 0, 0), (1, 1e-10, 0)]
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_reading_that_float32_flattens_gets_one_line(offset, step, notes, nested, monkeypatch, capsys):
    class Precise(Toy):
        box = Box(-np.inf, np.inf, (1,), np.float64)
        observation_space = Dict(a=box, b=Discrete(2)) if nested else box

        def observe(self):
            reading = offset + step * self.np_random.integers(2, size=1).astype(float)
            return {"a": reading, "b": 0} if nested else reading

    train(ppo, env_id=register(monkeypatch, Precise, max_episode_steps=5), num_steps=128, total_timesteps=256)
    assert capsys.readouterr().err.count("float32 cannot show") == notes


@pytest.mark.parametrize("which", ["observation_space", "action_space"])
def test_the_spaces_of_old_gym_are_refused(which, monkeypatch):
    old = type("Box", (), {"__module__": "gym.spaces.box", "shape": (1,)})()
    with refused("has a gym.spaces.box.Box for a space. Use those of gymnasium"):
        train(ppo, env_id=register(monkeypatch, type("Old", (Toy,), {which: old})))


def test_an_env_that_normalises_its_own_rewards_is_refused(monkeypatch):
    with refused("NormalizeReward"):
        train(ppo, env_id=register(monkeypatch, lambda: gym.wrappers.NormalizeReward(Counter(10))))


def test_python_callers_may_give_a_dict_of_kwargs_and_are_told_how_to_give_a_class():
    _, result = train(ppo, env_id="tests.envs:Counter-v0", env_kwargs={"length": 5}, run_dir="run")
    assert result["eval_lengths"] == main(ppo, "--evaluate", "run")[1]["eval_lengths"] == [5, 5]
    assert load_policy("run", env_kwargs={"length": 4})([0]) in (0, 1)
    record(lambda _: 0, "d.npz", env_id="tests.envs:Counter-v0", env_kwargs={"length": 4}, episodes=1)
    with np.load("d.npz") as file:
        assert (len(file["actions"]), file["env_kwargs"]) == (4, '{"length": 4}')
    with refused("Give its id.*gymnasium.register"):
        ppo.train(ppo.Args(env_id=Counter))


@pytest.mark.slow
@pytest.mark.parametrize("vector", ["sync", "async"])
def test_mujoco_warns_of_a_model_once_at_most(vector):
    status, out, err = shell(ppo, *flags(ppo, env_id="HalfCheetah-v4", vector=vector, eval_episodes=0))
    assert status == 0 and (out + err).count("WARNING") <= 1


def test_the_progress_line_is_a_mean_over_recent_episodes(monkeypatch, capsys):
    class Alternates(Toy):
        """Each iteration's two episodes both return 0, or both 8."""

        steps = 0

        def play(self, action):
            self.steps += 1
            return float((self.steps - 1) // 8 % 2), False

    train(ppo, env_id=register(monkeypatch, Alternates, max_episode_steps=8), num_envs=1, total_timesteps=80)
    assert capsys.readouterr().out.splitlines()[-2].endswith("return 4")


class Aim(Toy):
    """One step, whose action should be within 1 of 1000 + 20 x for the x that is shown."""

    def __init__(self, low):
        self.action_space = Box(low, np.inf, (1,))

    def observe(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x

    def play(self, action):
        return float(abs(action - 1000 - 20 * self.x)[0] < 1), True


gym.register("Aim-v0", Aim)


@each([bc, bc_lstm, bc_flow])
def test_unbounded_actions_far_from_zero_are_cloned(script):
    env = {"env_id": "Aim-v0", "env_kwargs": {"low": -np.inf}}
    record(lambda x: 1000 + 20 * x, "d.npz", **env, episodes=64)
    sizes = {"updates": 400, "epochs": 40, "hidden_size": 32, "horizon": 1, "action_steps": 1, "eval_episodes": 30}
    agent, result = train(script, **env, **sizes, learning_rate=5e-3, demos="d.npz", run_dir="run")
    assert np.mean(result["eval_returns"]) > 0.9
    assert main(script, "--evaluate", "run")[1]["eval_returns"] == result["eval_returns"]
    fresh = common.Policy(agent, common.make_env(common.RunArgs(**env)), torch.device("cpu"))
    assert fresh([0.5])[0] == load_policy("run")([0.5])[0] == pytest.approx(1010, abs=1)


def test_a_later_run_keeps_a_clones_action_units():
    env = {"env_id": "Aim-v0", "env_kwargs": {"low": -np.inf}}
    record(lambda x: 1000 + 20 * x, "d.npz", **env, episodes=8)
    record(lambda x: x, "other.npz", **env, episodes=8)
    train(bc, **env, demos="d.npz", run_dir="clone")
    train(ppo, **env, init_from="clone", total_timesteps=0, run_dir="ppo")
    train(bc, **env, init_from="clone", demos="other.npz", updates=0, run_dir="bc")
    assert load_policy("ppo")([0.5]) == load_policy("bc")([0.5]) == load_policy("clone")([0.5]) > 900


def test_a_single_bound_stays_where_it_was_among_the_policys_actions():
    env = common.make_env(common.RunArgs(**toy("Spaces", actions="half_bounded")))
    before = env.policy_action_space
    actions = np.array([[1005.0, -502]])
    env.fit_action_units(actions)
    assert env.policy_action_space == before and env.from_env(actions).tolist() == [[1, -1]]
