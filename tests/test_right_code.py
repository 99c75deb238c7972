"""A saved policy is refused by code that would make another policy of its weights."""

import shutil
from pathlib import Path

import pytest
import torch

from algos import bc, ppo, ppo_lstm
from tests.helpers import ROOT, SCRIPTS, each, edited, flags, main, refused, tiny, toy, train, weights, with_demos
from tools.policy import load_policy

WRONG = "does not act as it did"


def other_activations(text):
    return text.replace("nn.Tanh", "nn.Softsign").replace("nn.ReLU", "nn.ELU").replace("nn.SiLU", "nn.Tanh")


def train_copy(copy, script, **settings):
    return copy.train(copy.Args(**tiny(script, **with_demos(script, settings), learning_rate=0.03, run_dir="run")))


@each(SCRIPTS)
def test_an_edit_that_was_undone_is_noticed(script):
    copy = edited(script, lambda text: other_activations(text).replace("nn.Mish", "nn.Tanh"))
    train_copy(copy, script, **toy("Spaces", actions="box"))
    undone = edited(script, lambda text: text)
    for flag in ("--evaluate", "--resume", "--init-from"):
        with refused(WRONG):
            main(undone, flag, "run")
    with refused(WRONG):
        load_policy("run", script="idea.py")
    assert load_policy("run", script="run/script-copy.py")


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_so_is_one_of_a_shipped_script(actions):
    train_copy(edited(bc, other_activations), bc, **toy("Spaces", actions=actions))
    torch.save(torch.load("run/checkpoint.pt") | {"script": None}, "run/checkpoint.pt")  # as if made in algos/
    with refused(WRONG):
        main(bc, "--evaluate", "run")
    with refused(WRONG):
        load_policy("run")


def test_another_way_to_draw_from_the_same_probabilities_is_accepted():
    train(ppo, run_dir="run")
    sampler = "torch.distributions.Categorical(logits=self.log_p).sample()"
    copy = edited(ppo, lambda text: text.replace("(self.log_p + gumbel).argmax(-1)", sampler))
    assert sampler in Path("idea.py").read_text("utf-8") and main(copy, "--evaluate", "run")[1]["eval_returns"]


def test_so_is_one_that_never_reached_the_file(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn, "Tanh", torch.nn.ReLU)
        train(ppo, learning_rate=0.03, run_dir="run")
    with refused(WRONG):
        main(ppo, "--evaluate", "run")


def test_weights_that_a_copy_has_renamed_are_never_left_untrained():
    train(ppo, **toy("Spaces", actions="box"), run_dir="run")
    with refused("differ in their weights: spread, log_std"):
        main(edited(ppo, lambda text: text.replace("self.log_std = nn.P", "self.spread = nn.P")), "--evaluate", "run")


def test_so_is_one_that_only_changes_what_a_policy_remembers():
    train_copy(edited(ppo_lstm, lambda text: text), ppo_lstm, **toy("Spaces", actions="box"))
    forgetful = edited(ppo_lstm, lambda text: text.replace("return actions, next_state", "return actions, state"))
    with refused(WRONG):
        main(forgetful, "--evaluate", "run")


def test_a_shipped_script_of_release_0_3_that_was_edited_in_place_counts_as_a_copy():
    shutil.copytree(ROOT / "tests/fixtures/release_0_3/bc", "run")
    saved = torch.load("run/checkpoint.pt")
    torch.save(saved | {"code": other_activations(saved["code"])}, "run/checkpoint.pt")
    with refused("made by its script-copy.py"):
        main(bc, "--evaluate", "run")


@each(SCRIPTS)
def test_an_edit_that_leaves_the_policy_alone_is_accepted(script):
    _, result = train(script, run_dir="run")
    copy = edited(script, lambda text: text.replace("fused=True", "fused=False"))
    assert main(copy, "--evaluate", "run")[1]["eval_returns"] == result["eval_returns"]


@each(SCRIPTS)
def test_how_often_a_run_saves_changes_nothing_that_it_learns(script, monkeypatch):
    argv = flags(script, total_timesteps=64)
    seldom, _ = main(script, *argv)
    monkeypatch.setattr("plainrl.support.runs.CHECKPOINT_SECONDS", 0)
    assert weights(main(script, *argv)[0]).equal(weights(seldom))


def test_scripts_with_and_without_a_critic_evaluate_each_others_runs():
    for trainer, judge in ((bc, ppo), (ppo, bc)):
        _, result = train(trainer, run_dir=trainer.__name__)
        assert main(judge, "--evaluate", trainer.__name__)[1]["eval_returns"] == result["eval_returns"]


@each(SCRIPTS)
@pytest.mark.slow
def test_a_users_copy_of_a_script_of_release_0_3_runs_on(script):
    """Each of that release's checkpoints holds the script that made it."""
    old = Path(shutil.copytree(ROOT / "tests/fixtures/release_0_3" / script.__name__.removeprefix("algos."), "old"))
    code = torch.load(old / "checkpoint.pt")["code"]
    copy = edited(script, lambda _: code.replace("if _nearby and", "_nearby = ['.']\nif _nearby and"))
    theirs, ours = (main(code, "--evaluate", "old")[1]["eval_returns"] for code in (copy, script))
    assert theirs == pytest.approx(
        ours, rel=1e-6
    )  # an old trunk's layers gain columns of 0, which can change a rounding
    _, result = train_copy(copy, script, **toy("Spaces", actions="box"))
    assert main(copy, "--resume", "run")[1]["eval_returns"] == result["eval_returns"]
    assert load_policy("run", script="idea.py")([0, 0, 0]).shape == (2,)
