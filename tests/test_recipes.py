"""The recipes of docs/recipes.md, taken from the page itself."""

import json
import os
import re
import runpy
import shlex
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text import TaxiEnv
from plainrl.support.masks import MaskWatch

from algos import ppo
from benchmarks.patching import patched_copy, patched_module
from tests.helpers import ROOT, build, curve, main, play, shell, train
from tools.policy import _import_file, load_policy

PAGES = (ROOT / "docs/recipes.md").read_text("utf-8")
SECTIONS = {text.partition("\n")[0]: text for text in PAGES.split("\n## ")}


def block(title, language):
    """The first block in this language under the title."""
    return re.search(f"```{language}\n(.*?)```", SECTIONS[title], re.DOTALL)[1]


def save_example(title):
    """Write the section's Python to the file that its first line names."""
    code = block(title, "python")
    path = Path(code.split()[1])
    path.write_text(code, "utf-8")
    return path


def example(title):
    """The section's Python, imported."""
    return SimpleNamespace(**runpy.run_path(str(save_example(title))))


def flags_of(title):
    """The flags of the section's last command."""
    return shlex.split(block(title, "console").splitlines()[-1])[3:]


@pytest.fixture(autouse=True)
def own_modules(monkeypatch):
    """Each test imports the envs' modules anew, from its own folder."""
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for module, env_id in {"shaped": "FastCar-v0", "masked": "MaskedTaxi-v0"}.items():
        sys.modules.pop(module, None)
        gym.registry.pop(env_id, None)


def test_a_wrapped_env_pays_its_bonus_and_keeps_its_time_limit():
    save_example("Wrapping an env")
    _, result = train(ppo, env_id="shaped:FastCar-v0", save_demos="d.npz")
    played = np.load("d.npz")
    speeds = np.abs(played["observations"][1:200, 1])
    assert played["rewards"][:199] == pytest.approx(10 * speeds - 1, abs=1e-6)
    assert result["eval_lengths"] == [200, 200]
    assert result["eval_successes"] == [False, False]


@pytest.mark.slow
def test_the_wrapped_car_learns_to_reach_the_flag():
    save_example("Wrapping an env")
    _, result = main(ppo, *flags_of("Wrapping an env"))
    assert np.mean(result["eval_successes"]) >= 0.8


@pytest.fixture
def taxi_moves(monkeypatch):
    """Whether each step of any Taxi was legal, judged without the mask: an illegal one changes nothing."""
    moves = []
    step = TaxiEnv.step

    def watched(self, action):
        before = self.s
        result = step(self, action)
        moves.append(result[0] != before)
        return result

    monkeypatch.setattr(TaxiEnv, "step", watched)
    save_example("Action masks")
    return moves


MASK_RECIPES = {"ppo": "Action masks", "ppo_lstm": "Action masks with memory"}
each_mask_recipe = pytest.mark.parametrize("algo", MASK_RECIPES)


def test_without_the_diff_illegal_actions_are_taken_and_one_line_says_so(taxi_moves, capsys):
    train(ppo, env_id="masked:MaskedTaxi-v0", eval_episodes=0)
    assert np.mean(taxi_moves) < 0.8
    assert capsys.readouterr().err.count("ignores the env's action_mask") == 1


@pytest.mark.parametrize(("action", "said"), [(5, False), (6, True)])
def test_a_mask_in_a_dict_observation_is_noticed_too(action, said, capsys):
    MaskWatch(gym.spaces.Discrete(2, start=5)).see({"action_mask": np.int8([1, 0])}, {}, action)
    assert ("action_mask" in capsys.readouterr().err) == said


@each_mask_recipe
@pytest.mark.parametrize("sample", [False, True])
def test_no_illegal_action_in_training_evaluation_or_a_loaded_policy(taxi_moves, algo, sample, capsys):
    path = patched_copy(algo, block(MASK_RECIPES[algo], "diff"), Path.cwd())
    script = _import_file(path)
    settings = {"num_steps": 32, "total_timesteps": 128, "eval_episodes": 1, "eval_sample": sample}
    _, result = train(script, env_id="masked:MaskedTaxi-v0", run_dir="run", **settings)
    assert len(taxi_moves) >= 128 + result["eval_lengths"][0]
    policy = load_policy("run", script=path)
    env = gym.make("masked:MaskedTaxi-v0")
    for seed in range(20):
        observation, _ = env.reset(seed=seed)
        for _ in range(5):
            observation, *_ = env.step(policy(observation))
    assert all(taxi_moves)
    assert "action_mask" not in capsys.readouterr().err


@each_mask_recipe
def test_the_update_scores_the_masked_distribution(taxi_moves, algo):
    script = patched_module(algo, block(MASK_RECIPES[algo], "diff"))
    agent, envs, args = build(script, env_id="masked:MaskedTaxi-v0")
    agent.actor[-1].weight.data.zero_()
    agent.actor[-1].bias.data.zero_()
    rollout = play(script, agent, envs, 32)
    batch = script.make_batch(agent, rollout, args)
    taxi = TaxiEnv()
    options = [taxi.action_mask(state).sum() for state in batch.obs[:, 6:].argmax(1).tolist()]
    assert batch.log_probs.numpy() == pytest.approx(-np.log(np.array(options, float)), abs=1e-5)
    loss, stats = script.ppo_loss(agent, batch, args)
    assert loss.isfinite()
    assert stats["approx_kl"] < 1e-6


def test_the_only_legal_action_survives_a_draw_of_zero(monkeypatch):
    script = patched_module("ppo", block("Action masks", "diff"))
    monkeypatch.setattr(torch, "rand_like", lambda _: torch.tensor([[[0.5, 0.0]]]))
    assert script.Categorical(torch.tensor([[[-1e9, 0.0]]])).sample() == 1


@pytest.mark.slow
def test_the_masked_taxi_learns_to_deliver(taxi_moves):
    _, result = main(patched_module("ppo", block("Action masks", "diff")), *flags_of("Action masks"))
    assert np.mean(np.array(result["eval_returns"]) > 0) >= 0.8  # only a delivery within 20 steps earns that
    assert all(taxi_moves)


def test_a_gru_remembers():
    script = patched_module("ppo_lstm", block("A GRU for the LSTM", "diff"))
    agent, result = main(script, *flags_of("A GRU for the LSTM"), "--num-layers=2")
    assert isinstance(agent.trunk.rnn, torch.nn.GRU)
    assert np.mean(result["eval_returns"]) >= 0.7  # chance is 0.25


@pytest.mark.slow
def test_a_search_scores_its_trials_on_tuning_seeds_and_finds_settings_that_learn():
    pytest.importorskip("optuna")
    search = example("A search with Optuna")
    study = search.search(trials=4)
    results = [json.loads(path.read_text()) for path in Path("runs").glob("*/result.json")]
    for trial in study.trials:
        own = [result for result in results if trial.params.items() <= result["args"].items()]
        assert sorted(result["seed"] for result in own) == [100, 101]
        assert trial.value == pytest.approx(np.mean([result["eval_returns"] for result in own]))
    assert study.best_value == max(trial.value for trial in study.trials)
    assert search.score(study.best_params, seed=102) > 80  # a random policy lasts 22 steps


def offline_records(path):
    """The records of a small .wandb file. It has a header of 7 bytes, and so has each record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    assert len(data) < 32768  # a larger file splits records between blocks
    at = 7
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : at + 7 + length])
        at += 7 + length


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_every_curve_reaches_an_offline_wandb_run():
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}  # the second also ends telemetry
    for probe in ("STATS", "META", "MACHINE_INFO"):  # these may ask a cloud about the machine
        os.environ[f"WANDB_X_DISABLE_{probe}"] = "true"
    for folder in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        os.environ[f"WANDB_{folder}"] = os.getcwd()
    pytest.importorskip("wandb")
    _, result = train(ppo, run_dir="run", total_timesteps=160, seed=7)
    subprocess.run([sys.executable, save_example("Curves in Weights and Biases"), "run"], check=True, timeout=120)

    (path,) = Path("wandb").glob("offline-run-*/*.wandb")
    records = list(offline_records(path))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for tag in ("charts/episodic_return", "charts/learning_rate", "losses/value_loss"):
        assert [(row["_step"], row[tag]) for row in rows if tag in row] == curve("run", tag)
    assert [row["_step"] for row in rows] == list(range(16, 161, 16))
    assert as_dict(item for record in records for item in record.run.config.update)["seed"] == 7
    summary = as_dict(item for record in records for item in record.summary.update)
    assert summary["eval_returns"] == result["eval_returns"]


@pytest.mark.slow
def test_a_changed_copy_runs_beside_common():
    copy = SimpleNamespace(__file__=patched_copy("gail", block("States alone", "diff"), Path().resolve()))
    status, out, err = shell(copy, "--total-timesteps", 2048, "--eval-episodes", 1)
    assert (status, err) == (0, "") and "the demonstrations' own episodes have 500" in out
