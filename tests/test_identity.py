"""A run has one identity, and no command relabels it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from plainrl.support.study import variants

from algos import bc, bc_flow, gail, gail_lstm, gail_sac, ppo, tdmpc2
from plainrl import common
from tests.helpers import IMITATORS, ROOT, SCRIPTS, each, edited, flags, main, record, refused, total, toy, train
from tests.test_runs import contents, stop_after

MY_ENV = """
import gymnasium, my_rewards, tests.envs
class Mine(tests.envs.Toy):
    def play(self, action):
        return my_rewards.REWARD, False
gymnasium.register("Mine-v0", Mine, max_episode_steps=3)
"""


@pytest.fixture
def my_env(monkeypatch):
    """An env whose reward stands in a module that the env's own imports."""
    monkeypatch.syspath_prepend(".")
    Path("my_env.py").write_text(MY_ENV)
    Path("my_rewards.py").write_text("REWARD = 1")
    yield "my_env:Mine-v0"
    del sys.modules["my_env"], sys.modules["my_rewards"], sys.modules["gymnasium"].registry["Mine-v0"]


class Variant:
    """A result, which equals another if a table would put the two in one row."""

    def __init__(self, result):
        self.result = result

    def __eq__(self, other):
        runs = [variants.run_of(x.result, Path()) for x in (self, other)]
        return sum(map(len, variants.group(runs, (), (), lambda run: 0).values())) == 1


def variant(script, **settings):
    return Variant(train(script, **settings)[1])


def test_seeds_share_a_variant_wherever_they_ran_and_however_their_kwargs_are_spelt():
    first = variant(ppo, env_id="Pendulum-v1", env_kwargs='{"g":9,"max_episode_steps":3}')
    same = {"max_episode_steps": 3, "g": 9}
    assert first == variant(ppo, env_id="Pendulum-v1", env_kwargs=same, seed=2, torch_threads=2, eval_episodes=1)
    assert first != variant(ppo, env_id="Pendulum-v1", env_kwargs=same | {"g": 1})
    assert first != variant(ppo, env_id="Pendulum-v1", env_kwargs=same, gamma=0.5)


def test_an_edit_of_what_the_env_imports_makes_another_variant_and_another_folder(my_env):
    before = variant(ppo, env_id=my_env, run_dir="run")
    kept = contents("run")
    Path("my_rewards.py").write_text("REWARD = 100")
    assert variant(ppo, env_id=my_env) != before
    assert list(main(ppo, "--evaluate", "run")[1]["overrides"]) == ["env_code"]
    main(ppo, "--resume", "run", "--total-timesteps", 48)
    assert contents("run") == kept


def test_runs_from_the_clones_of_several_seeds_are_one_variant_but_not_that_from_scratch():
    for seed in (1, 2):
        train(bc, demos=None, seed=seed, run_dir=f"clone{seed}")
    train(bc, demos=None, updates=3, run_dir="longer")
    first, second, longer = (variant(ppo, init_from=run) for run in ("clone1", "clone2", "longer"))
    assert first == second and first not in (longer, variant(ppo))


@each(SCRIPTS)
def test_an_evaluation_keeps_its_runs_identity(script):
    train(script, run_dir="first")
    _, trained = train(script, init_from="first", **env_of("first"), run_dir="run")
    main(script, "--evaluate", "run", "--seed", 7, "--eval-episodes", 1, "--run-dir", "score")
    result = json.loads(Path("score/result.json").read_text())
    assert (result["identity"], result["overrides"]) == (trained["identity"], {})
    assert (result["identity"]["seed"], result["args"]["init_from"]) == (1, "first")


def env_of(run):
    return {key: common.load_checkpoint(run)["args"][key] for key in ("env_id", "env_kwargs")}


def test_an_evaluation_names_the_script_that_trained_and_says_how_it_differs():
    train(bc, demos=None, eval_every=1, run_dir="run")
    _, result = main(edited(ppo, lambda text: text), "--evaluate", "run/best.pt", "--eval-greedy")
    assert (result["algo"], result["script"]) == ("bc", None)
    assert result["overrides"] == {"eval_greedy": True, "checkpoint": "best"}


@each(SCRIPTS)
def test_an_evaluation_refuses_flags_that_it_would_ignore(script):
    argv = flags(script, run_dir="run")
    main(script, *argv)
    ignored = [["--learning-rate", 0.5], total(script, 9), ["--eval-every", 5]]
    for flag, value in ignored + [["--demos", "missing.npz"]] * (script in IMITATORS):
        with refused(f"--evaluate takes no {flag}"):
            main(script, "--evaluate", "run", flag, value)
    assert main(script, *argv, "--evaluate", "run", "--run-dir", "score")[1]["eval_returns"]  # the run's own are fine


@pytest.mark.parametrize(
    ("script", "flag", "override"),
    [(tdmpc2, ["--no-plan"], {"plan": False}), (bc_flow, ["--action-steps", 1], {"action_steps": 1})],
)
def test_an_evaluation_takes_the_flags_that_a_policy_acts_by(script, flag, override):
    _, trained = train(script, run_dir="run")
    for code in (script, edited(script, lambda text: text + "\n")):
        for run in ("run", ROOT / "tests/fixtures/release_0_3" / trained["algo"]):
            _, result = main(code, "--evaluate", run, *flag)
            assert result["overrides"] == override
            assert result["eval_returns"] != main(code, "--evaluate", run)[1]["eval_returns"]


@each(SCRIPTS)
def test_a_resume_never_relabels_a_finished_run(script):
    main(script, *flags(script, run_dir="run"), *total(script, 4))
    before = contents("run")
    with refused("cannot end at"):
        main(script, "--resume", "run", *total(script, 1))
    for flag, value in (["--seed", 7], ["--learning-rate", 1e-6]):
        with refused(f"changing {flag} would train nothing"):
            main(script, "--resume", "run", flag, value)
    assert contents("run") == before and not Path("runs").exists()


def test_a_resume_is_the_same_run_only_if_it_changes_nothing(monkeypatch):
    with stop_after(monkeypatch, 1):
        train(ppo, total_timesteps=48, run_dir="run")
    slower = main(ppo, "--resume", "run", "--learning-rate", 1e-6)[1]
    assert Variant(slower) != variant(ppo, total_timesteps=48, learning_rate=1e-6)
    assert Variant(main(ppo, "--resume", "run")[1]) == variant(ppo, total_timesteps=48)
    longer = main(ppo, "--resume", "run", "--total-timesteps", 64)[1]
    assert Variant(longer) != variant(ppo, total_timesteps=64)  # its learning rate fell twice


def test_a_total_that_adds_no_iteration_makes_no_other_run():
    _, first = train(ppo, run_dir="run")
    assert main(ppo, "--resume", "run", "--total-timesteps", 40)[1]["identity"] == first["identity"]


def test_a_second_evaluation_outlives_an_extension():
    train(ppo, run_dir="run")
    main(ppo, "--resume", "run", "--eval-episodes", 5)
    main(ppo, "--resume", "run", "--total-timesteps", 48)
    kept = [json.loads(path.read_text()) for path in Path("run").glob("step-32*.json")]
    assert sorted(len(result["eval_returns"]) for result in kept) == [2, 5]


def test_a_resume_keeps_the_weights_that_a_migration_could_not_use():
    shutil.copytree(ROOT / "tests/fixtures/release_0_2/gail_lstm", "run")
    stopped = torch.load("run/checkpoint.pt")
    stopped["args"]["total_timesteps"] = 48
    torch.save(stopped, "run/checkpoint.pt")
    old = Path("run/checkpoint.pt").read_bytes()
    main(gail_lstm, "--resume", "run", "--demos", "run/demos.npz")
    assert Path("run/step-32.pt").read_bytes() == old != Path("run/checkpoint.pt").read_bytes()


@each([gail, gail_lstm, gail_sac, bc])
def test_init_from_takes_the_runs_own_demonstrations_unless_others_are_given(script):
    env = {"env_id": "Hopper-v4"}
    _, clone = train(script, **env, demos=record(**env), num_demos=2, run_dir="clone")
    _, result = main(script, "--init-from", "clone", *total(script, 0), "--eval-episodes", 0)
    assert result["expert_return"] == clone["expert_return"] < 1000
    shipped = ROOT / "algos/demos/Hopper-v4.npz"
    assert common.parse(script.Args, {}, ["--init-from", "clone", f"--demos={shipped}"]).num_demos == 0


def test_init_from_takes_how_a_flow_policy_plays_its_chunks():
    train(bc_flow, horizon=4, action_steps=1, run_dir="run")
    for run, steps in (("run", 1), (ROOT / "tests/fixtures/release_0_3/bc_flow", 2)):
        args = common.parse(bc_flow.Args, {}, [f"--init-from={run}"])
        assert (args.horizon, args.action_steps) == (4, steps)


def test_a_run_from_another_machine_finds_its_demonstrations_as_they_were_given(monkeypatch):
    Path("worker").mkdir()
    shutil.copy(record(), "worker/d.npz")
    with monkeypatch.context() as patch:
        patch.chdir("worker")
        train(bc, demos="d.npz", run_dir="run")
    Path("worker").rename("home")
    monkeypatch.chdir("home")
    assert main(bc, "--resume", "run", "--updates", 3)[1]["steps"] == 3


def test_a_clone_is_not_scored_on_the_starts_of_its_demonstrations():
    train(ppo, **toy("Match"), total_timesteps=0, eval_episodes=20, save_demos="d.npz")
    agent, result = train(bc, **toy("Match"), demos="d.npz", eval_episodes=20)
    args = common.RunArgs(**toy("Match"), eval_episodes=20)
    scored = []
    assert common.evaluate(agent, common.make_env(args), args, scored.append)["eval_returns"] == result["eval_returns"]
    assert not np.isin([step.observation for step in scored], np.load("d.npz")["observations"]).any()


def test_nor_is_it_in_an_env_that_draws_from_the_global_generator(monkeypatch):
    monkeypatch.setattr("tests.envs.Match.observe", draw_globally)
    _, result = train(ppo, **toy("Match"), total_timesteps=0, eval_episodes=5, save_demos="d.npz")
    assert not np.isin(result["eval_returns"], np.load("d.npz")["rewards"]).any()


def draw_globally(env):
    env.target = np.random.rand(1).astype(np.float32)
    return env.target


def test_a_run_folder_may_begin_with_the_name_of_its_envs_module(my_env):
    train(ppo, env_id=my_env, run_dir="my_env_run")
    assert main(ppo, "--evaluate", "my_env_run")[1]["eval_returns"] == [3, 3]
