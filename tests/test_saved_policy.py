"""A saved policy acts as it did, or is refused. Loading it runs nothing that came with it."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from algos import bc_lstm, ppo, sac, tdmpc2, trpo_lstm
from plainrl import common, support
from tests.envs import ACTIONS, OBSERVATIONS, Toy
from tests.helpers import ANY_SPACE, ROOT, each, edited, flags, main, refused, total, toy, train
from tests.test_policy import own_loop
from tools.policy import _import_file, load_policy
from tools.record import record

FIXTURES = ROOT / "tests/fixtures"
RETURNS = {
    f"{release}/{name}": returns
    for release in ("release_0_2", "release_0_3")
    for name, returns in json.loads((FIXTURES / release / "returns.json").read_text()).items()
}


class Arm(Toy):
    def __init__(self, bound=2, keys="ab"):
        self.observation_space = Dict([(key, Box(-1, 1, (1,))) for key in keys])
        self.action_space = Box(-bound, bound, (1,))

    def observe(self):
        return {"a": np.float32([0.5]), "b": np.float32([self.t / 3])}


gym.register("Arm-v0", Arm, max_episode_steps=3)
gym.register("Normalised-v0", lambda: gym.wrappers.NormalizeObservation(Toy()), max_episode_steps=3)


@each([ppo, sac])
@pytest.mark.parametrize("flag", ["--evaluate", "--resume", "--init-from"])
@pytest.mark.parametrize(("kwargs", "named"), [('{"bound": 4}', "action_bounds"), ('{"keys": "ba"}', "observations")])
def test_other_bounds_or_another_order_of_keys_are_refused(script, flag, kwargs, named):
    train(script, env_id="Arm-v0", run_dir="run")
    with refused(f"does not fit.*{named}"):
        main(script, flag, "run", "--env-kwargs", kwargs)


SPACES = [{"obs": obs} for obs in OBSERVATIONS if obs != "sequence"]
SPACES += [{"actions": actions} for actions in ACTIONS if actions != "nested"]


@pytest.mark.parametrize("spaces", SPACES, ids=lambda spaces: "-".join(*spaces.items()))
def test_a_policy_loads_without_its_simulator(spaces, monkeypatch):
    _, result = train(ppo, **toy("Spaces", **spaces), learning_rate=0.1, run_dir="run")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tests.envs", None)
        policy = load_policy("run")
    assert own_loop(policy, result["args"]) == result["eval_returns"]


@pytest.mark.slow
def test_a_policy_exports_without_its_simulator(monkeypatch):
    pytest.importorskip("onnxscript")
    from tools.export import export

    train(ppo, **toy("Spaces", obs="nested", actions="lopsided"), run_dir="run")
    monkeypatch.setitem(sys.modules, "tests.envs", None)
    export("run", "policy.onnx")
    assert pytest.importorskip("onnxruntime").InferenceSession("policy.onnx").get_outputs()[0].shape[1:] == [2, 2]


def test_an_env_that_normalises_its_own_observations_is_refused():
    with refused("NormalizeObservation"):
        train(ppo, env_id="Normalised-v0")


@pytest.mark.parametrize("flag", ["--evaluate", "--resume", "--init-from"])
def test_a_shipped_script_refuses_an_edited_copys_run_but_not_an_unchanged_ones(flag):
    train(edited(ppo, lambda text: text), run_dir="same")
    assert main(ppo, flag, "same", *flags(ppo))[1]["eval_returns"]
    copy = edited(ppo, lambda text: text.replace("nn.Tanh()", "nn.ReLU()"))
    train(copy, run_dir="run")
    with refused("made by .*idea.py"):
        main(ppo, flag, "run")
    assert main(copy, flag, "run", *flags(ppo))[1]["eval_returns"]


def test_a_copy_that_is_kept_beside_the_shipped_scripts_is_still_a_copy(monkeypatch):
    Path("algos").mkdir()
    Path("algos/mine.py").write_text(Path(ppo.__file__).read_text("utf-8").replace("nn.Tanh()", "nn.ReLU()"), "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(support.checkpoints, "ROOT", Path.cwd())
        train(_import_file(Path("algos/mine.py").resolve()), run_dir="run")
    with refused("made by .*mine.py"):
        main(ppo, "--evaluate", "run")


def as_in_release_0_3(text):
    """With the import that finds a common.py beside the script."""
    return text.replace("from plainrl import common", "sys.path.insert(0, str(Path(__file__).parent))\nimport common")


def test_a_copy_is_loaded_with_the_common_py_that_it_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    train(edited(ppo, as_in_release_0_3), **toy("Spaces", actions="box"), run_dir="run")
    Path("common.py").write_text((ROOT / "common.py").read_text("utf-8") + "RunningMeanStd.is_mine = True\n", "utf-8")
    before = sys.modules["common"]
    assert load_policy("run", script="idea.py").agent.obs_stats.is_mine and sys.modules["common"] is before


@each(ANY_SPACE)
def test_init_from_keeps_sigma_unless_a_flag_sets_it(script, monkeypatch):
    monkeypatch.setattr(script, "widen_noise", lambda *_: None, raising=False)  # it has tests of its own
    settings = toy("Spaces", actions="box") | {"total_timesteps": 0, "epochs": 0, "updates": 0}
    train(script, **settings, init_log_std=-1.5, run_dir="run")
    presets = {"Spaces": {"init_log_std": 1.0}}  # which is for a new policy
    for given, expected in [({}, -1.5), ({"init_log_std": -2}, -2), ({"init_log_std": -0.5}, -0.5)]:
        agent, _ = script.train(common.parse(script.Args, presets, flags(script, **settings, init_from="run", **given)))
        assert agent.log_std.tolist() == [expected] * 2


def test_the_papers_sizes_are_taken_from_python_too():
    agent, result = tdmpc2.train(tdmpc2.Args(paper=True, hidden_size=8, total_timesteps=0, eval_episodes=0))
    assert (len(agent.q[0].weight), agent.args.hidden_size, result["args"]["num_elites"]) == (5, 8, 64)


@pytest.mark.parametrize(
    ("module", "run"),
    [("theirs.helper", "theirs"), ("helper", "."), ("theirs.absent", "theirs"), ("link.theirs.helper", "link/theirs")],
)
def test_nothing_in_a_received_runs_folder_is_run(module, run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    saved = torch.load(ROOT / "tests/fixtures/format1/ppo.pt")
    saved["args"]["env_id"] = f"{module}:Pendulum-v1"
    Path("disk").mkdir()
    Path("link").symlink_to("disk")
    Path(run).mkdir(exist_ok=True)
    torch.save(saved, f"{run}/checkpoint.pt")
    for file in ("helper.py", "__init__.py"):
        Path(run, file).write_text("open('was run', 'w').close()")
    for flag in ("--evaluate", "--resume", "--init-from"):
        with refused("its own folder"):
            main(ppo, flag, run)
    with refused("its own folder"):
        load_policy(run)
    assert main(ppo, "--evaluate", run, "--env-id", "Pendulum-v1")[1]["eval_returns"]
    assert not Path("was run").exists()


def test_loading_and_recording_leave_a_gpus_generators_alone(monkeypatch):
    train(ppo, run_dir="run")
    seeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeded.append)
    load_policy("run")
    record(lambda _: 0, "d.npz", env_id="CartPole-v1", episodes=1)
    assert not seeded


@pytest.mark.parametrize("name", RETURNS)
def test_the_runs_of_earlier_releases_act_as_they_did_and_resume(name):
    """Never make these fixtures again: they stand for the files that users hold."""
    script = sys.modules[f"algos.{Path(name).name.partition('-')[0]}"]
    shutil.copytree(FIXTURES / name, "run")
    _, result = main(script, "--evaluate", "run")
    assert result["eval_returns"] == pytest.approx(RETURNS[name], rel=1e-4)
    assert own_loop(load_policy("run"), result["args"]) == pytest.approx(RETURNS[name], rel=1e-4)
    demos = ["--demos", "run/demos.npz"] * hasattr(script.Args, "demos")
    steps = main(script, "--resume", "run", *total(script, 3), *demos)[1]["steps"]
    assert steps == common.load_checkpoint("run")["step"] > result["steps"]
    resumed = main(script, "--evaluate", "run")[1]
    assert own_loop(load_policy("run"), resumed["args"]) == resumed["eval_returns"]


@pytest.mark.parametrize("name", ["ppo_lstm", "gail_lstm", "bc_lstm"])
def test_an_old_recurrent_run_keeps_adams_moments_of_each_weight(name):
    """Its LayerNorm and its narrower layers must not shift them to other weights or columns."""
    shutil.copytree(FIXTURES / "release_0_3" / name, "run")
    old = torch.load("run/checkpoint.pt")["state"]
    script = sys.modules[f"algos.{name}"]
    demos = ["--demos", "run/demos.npz"] * hasattr(script.Args, "demos")
    agent, _ = main(script, "--resume", "run", *total(script, 3), *demos)
    new = common.load_checkpoint("run")["state"]
    trained = [weights for key, weights in agent.named_parameters() if script is not bc_lstm or key != "log_std"]
    assert [x["exp_avg"].shape for x in new["optimizer"]["state"].values()] == [weights.shape for weights in trained]

    width = agent.trunk.width
    for place, before in old["optimizer"]["state"].items():
        squares = new["optimizer"]["state"][place]["exp_avg_sq"]
        if squares.shape != before["exp_avg_sq"].shape:
            changes = squares.shape[1] - before["exp_avg_sq"].shape[1]
            assert not squares[:, width : width + changes].any()  # an old policy never reads them
            squares = torch.cat([squares[:, :width], squares[:, width + changes :]], 1)
        assert (squares >= 0.95 * before["exp_avg_sq"]).all()  # a few steps let them decay by less than that


def test_an_old_recurrent_run_of_another_script_is_not_resumed():
    shutil.copytree(FIXTURES / "release_0_3/ppo_lstm", "run")
    with refused("--init-from"):
        main(trpo_lstm, "--resume", "run")
