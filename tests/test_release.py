"""What was written against release 0.1 keeps working, and what it learned is still learned."""

import ast
import dataclasses
import inspect
import shutil

import numpy as np
import pytest
import torch

import common
from algos import a2c, bc_lstm, gail, gail_lstm, gail_sac, ppo, ppo_lstm, trpo, trpo_lstm
from algos.demos import formats
from tests import release
from tests.helpers import ANY_SPACE, OFF_POLICY, ROOT, SCRIPTS, each, flags, name, record, tiny, toy, train, weights

MODULES = {"common.py": common, "algos/demos/formats.py": formats} | {f"algos/{name(x)}.py": x for x in SCRIPTS}
RETUNED = {gail: {"reward", "fine_tune_scale", "gamma", "anneal_std"}}  # defaults that have changed
RETUNED[gail] |= {"disc_learning_rate", "disc_steps", "gradient_penalty", "critic_warmup"}
RETUNED |= {gail_lstm: {"reward"}, gail_sac: {"reward"}}
RETUNED[gail_sac] |= {"absorbing_rows", "disc_steps", "gradient_penalty", "total_timesteps", "num_envs", "num_steps"}
RETUNED[gail_sac] |= {"update_ratio", "gamma", "tau"}
RETUNED[ppo] = {"update_epochs", "num_minibatches", "target_kl", "ent_coef"}
RETUNED[a2c] = {"num_envs", "num_steps", "learning_rate", "critic_learning_rate", "ent_coef", "bound_coef"}
RETUNED[trpo] = {"max_kl", "learning_rate", "update_epochs", "num_minibatches", "ent_coef"}
RETUNED[ppo_lstm] = {"gae_lambda", "ent_coef", "critic_warmup", "fine_tune_scale"}
ADDED = {ppo: {"critic_learning_rate": None, "anneal_share": 1.0}}  # new settings, with 0.1's behaviour
ADDED |= {script: {"bound_coef": 0.0, "anneal_share": 1.0} for script in (trpo, trpo_lstm)}
ADDED[gail] = ADDED[ppo] | {"expert_stats": False}
ADDED[gail_sac] = {"expert_share": 0.0, "mixup": False}


def released_defaults(script):
    return {key: getattr(release.released(script).Args, key) for key in RETUNED.get(script, ())}


def assert_takes_the_same_calls(old, new, label):
    before = list(inspect.signature(old).parameters.values())
    after = list(inspect.signature(new).parameters.values())
    after.sort(key=lambda parameter: parameter.kind == parameter.KEYWORD_ONLY)
    assert [(x.name, x.kind) for x in after[: len(before)]] == [(x.name, x.kind) for x in before], label
    assert all(y.default is not y.empty for x, y in zip(before, after) if x.default is not x.empty), label
    assert all(x.default is not x.empty for x in after[len(before) :]), label


@pytest.mark.parametrize("file", MODULES)
def test_functions_classes_arguments_and_tuple_fields_stay(file):
    old = release.load(file, None if file == "common.py" else release.load("common.py"))
    for node in ast.parse(release.source(file)).body:
        if isinstance(node, ast.Assign) and file == "common.py":
            assert hasattr(common, node.targets[0].id)
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            before, after = getattr(old, node.name), getattr(MODULES[file], node.name)
            assert getattr(before, "_fields", None) == getattr(after, "_fields", None), node.name
            if not node.name.endswith("Error"):
                assert_takes_the_same_calls(before, after, node.name)
            for method in node.body if isinstance(node, ast.ClassDef) else []:
                if isinstance(method, ast.FunctionDef):
                    assert_takes_the_same_calls(getattr(before, method.name), getattr(after, method.name), method.name)


@each(SCRIPTS)
def test_every_released_flag_parses_and_the_released_presets_are_the_same(script):
    old, argv, expected = release.released(script), [], {}
    for field in dataclasses.fields(old.Args):
        flag = field.name.replace("_", "-")
        if isinstance(field.default, bool):
            argv.append(f"--no-{flag}" if field.default else f"--{flag}")
            expected[field.name] = not field.default
        else:
            argv.append(f"--{flag}={field.default}")
        assert getattr(script.Args, field.name) == field.default or field.name in RETUNED[script]
    expected |= {key: x for key, x in released_defaults(script).items() if not isinstance(x, bool)}
    assert common.parse(script.Args, {}, argv) == script.Args(**expected)
    if script not in (a2c, gail, gail_sac, ppo, ppo_lstm, trpo):
        assert all(script.Args(**script.PRESETS[env]) == script.Args(**preset) for env, preset in old.PRESETS.items())


@each(list(RETUNED))
def test_the_manuals_flags_give_the_releases_defaults(script):
    rows = [line.split("|") for line in (ROOT / "docs/development.md").read_text().splitlines() if line.startswith("|")]
    (given,) = (row[2].strip(" `").split() for row in rows if f"`{name(script)}.py`" in row[1])
    assert common.parse(script.Args, {}, given) == script.Args(**released_defaults(script), **ADDED.get(script, {}))


def three_runs(script, version, folder, settings):
    """What the checkpoints hold after a fresh run, its extension, and a new run from it."""
    longer = ["--epochs", "4"] if script is bc_lstm else ["--total-timesteps", "96"]
    commands = {
        "fresh": flags(script, **settings, run_dir=f"{folder}/fresh"),
        "resumed": ["--resume", f"{folder}/resumed", *longer],
        "tuned": flags(script, **settings, init_from=f"{folder}/fresh", run_dir=f"{folder}/tuned", seed=2) + longer,
    }
    added = [f"--no-{key}" if x is False else f"--{key}={x}" for key, x in ADDED.get(version, {}).items()]
    commands["fresh"] += added  # but a resumed run must find out by itself
    commands["tuned"] += added
    found = {}
    for run, argv in commands.items():
        if run == "resumed":  # all versions go on from the release's files
            shutil.copytree("0.1/fresh", f"{folder}/resumed")
        _, result = version.train(version.common.parse(version.Args, version.PRESETS, argv))
        state = common.load_checkpoint(f"{folder}/{run}")["state"]
        found[run] = {f"{part} {key}": x for part in state for key, x in state[part].items() if torch.is_tensor(x)}
        found[run] |= {key: torch.tensor(result[key]) for key in ("steps", "eval_returns")}
    return found


QUICK = [(script, {"actions": "box"}, {}) for script in SCRIPTS]
CASES = [(script, {"obs": "nested", "actions": "multi"}, {"num_layers": 2, "fisher": "kl"}) for script in ANY_SPACE]
CASES += [(script, {"actions": "lopsided"}, {"learning_starts": 24, "buffer_size": 40}) for script in OFF_POLICY]
CASES += [(gail, {"actions": "box"}, {"bc_steps": 3, "anneal_std": True, "causal_entropy": 0.1, "demo_subsample": 2})]
CASES += [(gail_lstm, {"actions": "box"}, {"causal_entropy": 0.1, "demo_subsample": 2})]
CASES += [(script, {"obs": "grey"}, {}) for script in (ppo, trpo, bc_lstm)]


@pytest.mark.parametrize(
    ("script", "spaces", "settings"),
    QUICK + [pytest.param(*x, marks=pytest.mark.slow) for x in CASES],
    ids=lambda x: name(x) if x in SCRIPTS else "",
)
def test_one_seed_gives_the_releases_weights(script, spaces, settings):
    settings = tiny(script, **toy("Spaces", **spaces), **settings, critic_warmup=32, ent_coef=0.01)
    settings = released_defaults(script) | settings
    settings["demos"] = record(**toy("Spaces", **spaces))
    expected = three_runs(script, release.released(script), "0.1", settings)
    versions = {"today": script, "kept": release.kept_by_a_user(script)}
    if script is gail_sac and spaces["actions"] == "lopsided":  # a constant action, which `common` does not magnify
        del versions["kept"]
    for folder, version in versions.items():
        for run, found in three_runs(script, version, folder, settings).items():
            torch.testing.assert_close({key: found[key] for key in expected[run]}, expected[run], atol=0, rtol=0)


@each([gail, gail_lstm, gail_sac])
def test_an_expert_that_never_terminates_gives_the_releases_weights_with_the_default_reward(script):
    data = dict(np.load(record(**toy("Counter", continuous=True))))
    np.savez("d.npz", **data | {"terminations": data["truncations"], "truncations": data["terminations"]})
    settings = tiny(script, **toy("Counter", continuous=True), demos="d.npz")
    old = release.released(script)
    expected, _ = old.train(old.Args(**settings))
    settings = released_defaults(script) | settings | {"reward": script.Args.reward}
    assert weights(train(script, **settings, **ADDED.get(script, {}))[0].actor).equal(weights(expected.actor))


def test_a_released_script_finds_the_shipped_demonstrations(monkeypatch):
    old = release.kept_by_a_user(gail)
    monkeypatch.setattr(old, "__file__", str(ROOT / "algos/gail.py"))
    assert old.train(old.Args(**tiny(gail)))[1]["expert_return"] == 500
