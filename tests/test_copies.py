"""A function that several scripts have is the same text in all, so a fix in one cannot miss the others."""

import ast
import collections
import re
from pathlib import Path

import pytest

from algos import bc, bc_lstm, gail, gail_lstm, ppo, ppo_lstm, trpo, trpo_lstm
from tests.helpers import ROOT, SCRIPTS, name

OWN = {"Args", "train"}  # every script has its own
RECURRENT = {"ppo_lstm", "trpo_lstm", "gail_lstm", "bc_lstm"}
TRUST_REGION = {"trpo", "trpo_lstm"}
OFF_POLICY = {"sac", "gail_sac", "tdmpc2"}
CLONES = {"bc", "bc_lstm"}  # they have no critic, and replay no rollout
GAIL = {"gail", "gail_lstm"}
BOUNDED = {"a2c", "trpo", "ppo", "trpo_lstm", "ppo_lstm"}  # their loss reads the action bounds
VARIANTS = {  # definition: the sets of scripts whose copy differs from the others'
    # They carry the LSTM's state, or read the trunk's features.
    **dict.fromkeys(["Rollout", "approx_kl", "update_policy", "update_critic"], [RECURRENT]),
    **dict.fromkeys(["Batch", "make_batch", "ppo_loss", "cloning_loss"], [RECURRENT, GAIL, CLONES, OFF_POLICY]),
    "Trunk": [CLONES],
    # Other kinds of policy.
    **dict.fromkeys(["make_cnn", "ImageEncoder", "make_encoder"], [{"bc_flow"}]),  # its first weights are orthogonal
    "collect_rollout": [RECURRENT, OFF_POLICY, {"tdmpc2"}],
    **dict.fromkeys(["make_q_network", "Critic", "critic_loss", "actor_loss"], [{"sac"}]),  # distributional critics
    "Agent": [RECURRENT, OFF_POLICY, {"tdmpc2"}, {"bc_flow"}, CLONES, BOUNDED],
    "update": [RECURRENT, OFF_POLICY, {"sac"}, {"tdmpc2"}, {"a2c"}, {"bc"}, {"bc_flow"}],  # some take one step
    # gail_sac.py has Mixup, rewards steps as it replays them, and has no discrete or out-of-bounds actions.
    "expert_data": [RECURRENT, OFF_POLICY],
    "discriminator_loss": [OFF_POLICY],
    "relabel": [RECURRENT, OFF_POLICY],
    "Discriminator": [RECURRENT, OFF_POLICY],
    **dict.fromkeys(["descend", "main"], [{"tdmpc2"}]),  # it clips gradients, and has --paper
    "set_learning_rates": [{"a2c"}, OFF_POLICY, {"tdmpc2"}],
    **dict.fromkeys(["Gaussian", "Categorical"], [TRUST_REGION, {"bc"}]),  # each method is compared too
}


def definitions():
    found = collections.defaultdict(dict)
    for script in SCRIPTS:
        lines = Path(script.__file__).read_text("utf-8").splitlines()
        nodes = [(node, "") for node in ast.parse("\n".join(lines)).body]
        for node, prefix in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min([node.lineno] + [decorator.lineno for decorator in node.decorator_list])
                found[prefix + node.name][name(script)] = "\n".join(lines[first - 1 : node.end_lineno])
                if node.name in ("Gaussian", "Categorical", "Trunk"):
                    nodes += [(method, f"{node.name}.") for method in node.body]
    return found


def test_same_name_means_same_text():
    for definition, copies in definitions().items():
        groups = collections.defaultdict(set)
        for script, text in copies.items():
            groups[tuple(script in variant for variant in VARIANTS.get(definition, []))].add(text)
        assert definition in OWN or all(len(texts) == 1 for texts in groups.values()), definition


def constants(script):
    return {key: value for key, value in vars(script).items() if key.isupper() and key not in ("F", "PRESETS")}


@pytest.mark.parametrize(("parent", "child"), [(ppo, ppo_lstm), (trpo, trpo_lstm), (gail, gail_lstm), (bc, bc_lstm)])
def test_a_recurrent_script_has_its_parents_constants_and_defaults(parent, child):
    theirs = constants(parent) | vars(parent.Args())
    ours = constants(child) | vars(child.Args())
    differing = {key for key in theirs if key not in ours or ours[key] != theirs[key]}
    of_sequences = {"updates", "batch_size", "LEAST_UPDATES", "UPDATES_PER_ROOT"}  # bc_lstm.py reads whole episodes
    of_sequences |= {"learning_rate", "WEIGHT_DECAY"}  # in smaller steps, with as much decay in each
    assert differing == (of_sequences if parent is bc else set())


def test_gail_is_ppo_with_additions():
    """All that it lacks or changes is on this list, besides the docstring, the defaults and the presets."""
    parent, child = (Path(script.__file__).read_text("utf-8") for script in (ppo, gail))
    code = parent[parent.index("class Gaussian") : parent.index("# Settings tuned")]
    widen_noise = code[code.index("def widen_noise") : code.index("def train")]  # it would read the env's reward
    lacking = [line for line in code.replace(widen_noise, "").splitlines() if line not in child.splitlines()]
    subjects = ["bounds", "def make_batch", "return Batch", "out of bounds", "excess", "BOUND_COEF", '"ppo"']
    subjects += ["widen_noise", "make_batch", "update(agent", "keeps the statistics", "obs_stats.update"]
    assert len(lacking) == len(subjects) and all(subject in line for subject, line in zip(subjects, lacking)), lacking


def test_every_script_is_tested_and_stands_alone():
    assert {path.stem for path in ROOT.glob("algos/*.py")} == set(map(name, SCRIPTS))
    for path in [*ROOT.glob("algos/**/*.py"), ROOT / "common.py"]:
        text = path.read_text("utf-8")
        assert not re.search(r"^\s*(from|import) (algos|benchmarks)", text, re.MULTILINE), path
        assert not re.search(r"(?<!self)(?<!super\(\))\._(?!_|replace\b)\w", text), f"{path} uses a private name"


def test_the_layouts_arrows_point_one_way():
    assert not list(ROOT.glob("algos/*/**/*.py"))
    upwards = re.compile(r"^\s*(from|import) .*\b(common|algos|tools|benchmarks)\b", re.MULTILINE)
    for path in ROOT.glob("support/**/*.py"):
        assert not upwards.search(path.read_text("utf-8")), path
    for path in [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("tools/*.py"), *ROOT.glob("tests/*.py")]:
        second_copy = re.search(r"^\s*(from|import) support\b", path.read_text("utf-8"), re.MULTILINE)
        assert not second_copy, f"{path} must import plainrl.support, as the scripts do"
    for path in ROOT.glob("algos/*.py"):
        assert not re.search(r"\bsupport\.\w", path.read_text("utf-8")), f"{path} must take that from common.py"
