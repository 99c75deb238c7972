"""Turns a checkpoint of format 1, which releases 0.1 and 0.2 wrote, into one of format 2 as it is loaded."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# Flags that some runs lack, with the values that those were trained by.
_LATER_FLAGS = {"gail_sac": {"mixup": False, "expert_share": 0.0}}
# How the SHA-256 of each of release 0.2's scripts begins.
_RELEASED_SCRIPTS = {
    "2c31bdfe6a123c46",
    "7631444eb33fa1c4",
    "149a660e97d582f5",
    "37a8ddc9734cf13f",
    "2671bc60ff2b2fe6",
    "8b6947252ec58922",
    "b84eb0253b27a5ce",
    "c4aec3f142a8b33d",
    "38091ba33903dd0f",
    "c57b9b033bd9938f",
    "4e94d550245968d4",
}


def _is_an_unchanged_copy(script: str) -> bool:
    path = Path(script)
    if path.suffix != ".py" or not path.is_file():
        return False
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16] in _RELEASED_SCRIPTS


def _give_the_critic_a_group(saved: dict[str, Any]) -> None:
    """Adam had one group of weights, of which the critic's were the last."""
    saved["args"]["critic_learning_rate"] = saved["args"]["learning_rate"]
    (group,) = saved["state"]["optimizer"]["param_groups"]
    critics = sum(key.startswith("critic.") for key in saved["state"]["agent"])
    halves = (group["params"][:-critics], group["params"][-critics:])
    saved["state"]["optimizer"]["param_groups"] = [group | {"params": half} for half in halves]


def _renamed(key: str) -> str:
    """A CNN's eight layers stood first in a network, and are now one module of it."""
    match = re.fullmatch(r"(actor|critic|trunk\.encoder)\.(\d+)(\.\w+)", key)
    if not match:
        return key
    network, layer, name = match[1], int(match[2]), match[3]
    return f"{network}.0.cnns.0.{layer}{name}" if layer < 8 else f"{network}.{layer - 7}{name}"


def _merge_the_discriminators_layers(saved: dict[str, Any]) -> None:
    """In gail.py, two linear layers in a row followed its CNN. One does the same, and Adam starts anew on it."""
    state = saved["state"]["discriminator"]
    for key in [key for key in state if key.startswith("features.")]:
        state[key.replace("features.1", "net.0.cnns.0")] = state.pop(key)
    joint = state.pop("net.0.weight")
    of_image, state["net.0.linear.weight"] = joint[:, : len(joint)], joint[:, len(joint) :]
    state["net.0.linear.bias"] = state.pop("net.0.bias")
    for key in ("net.0.cnns.0.7.weight", "net.0.cnns.0.7.bias"):
        state[key] = of_image @ state[key]
    saved["state"]["disc_optimizer"]["state"] = {}


def _upgrade_the_cnn(saved: dict[str, Any], shape: list[int]) -> None:
    """Pixels had one mean, and a large image's first kernel was 3 by 3, as it still is once padded with zeros."""
    if saved["algo"] == "gail":
        _merge_the_discriminators_layers(saved)
    size = math.prod(shape)
    for state in saved["state"].values():
        has_trunk = any(key.startswith("trunk.") for key in state)
        for key in list(state):
            if "obs_stats." in key:
                state[key] = state[key] // size if key.endswith("count") else state[key].repeat(size)
            elif key.startswith("trunk.encoder." if has_trunk else ("actor.", "critic.")):
                state[_renamed(key)] = state.pop(key)
        if min(shape[1:]) >= 32:
            _widen_first_kernels(state, shape[0])
    saved["adapt"] = True


def _widen_first_kernels(state: dict, channels: int) -> None:
    """Of weights, or of Adam's moments."""
    for key, x in state.items():
        if isinstance(x, dict):
            _widen_first_kernels(x, channels)
        elif isinstance(x, torch.Tensor) and x.shape == (16, channels, 3, 3):
            state[key] = F.pad(x, (2, 2, 2, 2))


def adapt(parts: dict[str, Any]) -> bool:
    """Give a run's CNNs the strides that they had, and take their LayerNorm out. Its later checkpoints say so too."""
    for module in [x for part in parts.values() if isinstance(part, nn.Module) for x in part.modules()]:
        for cnn in getattr(module, "cnns", []):
            cnn[0].stride = cnn[4].stride = (2, 2)
            cnn[-1] = nn.Identity()
    return True


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The run's spaces stay unknown, but for their sizes, and so do its code and its demonstrations."""
    algo = saved["algo"]
    args = saved["args"] = _LATER_FLAGS.get(algo, {}) | saved["args"]
    args["eval_greedy"] = True
    if "paper" in args:  # its sizes are among the other settings already
        args["paper"] = False
    for state in saved["state"].values():
        for key in list(state) if isinstance(state, dict) else []:
            if key.endswith("stats.var"):  # RunningMeanStd had one epsilon for all readings
                state.setdefault(key.removesuffix("var") + "eps", torch.full_like(state[key], 1e-8))
    saved["state"].get("discriminator", {}).pop("absorbing", None)  # a constant
    if algo == "gail_lstm":  # its discriminator had an LSTM of its own. A resumed run trains a new one
        del saved["state"]["discriminator"], saved["state"]["disc_optimizer"]
    if algo in ("ppo", "gail", "ppo_lstm", "gail_lstm") and args.get("critic_learning_rate") is None:
        _give_the_critic_a_group(saved)

    layout = saved["layout"]
    shape = layout.pop("observations")
    layout["obs_shape"] = [shape, 0] if len(shape) == 3 else shape
    args["cnn"] = len(shape) == 3 or shape[0] < 256  # a longer vector may be an image that was flattened
    if len(shape) == 3:
        _upgrade_the_cnn(saved, shape)
    del layout["actions"]
    for state in saved["state"].values():
        for key in [key for key in state if key.endswith("stats.var")]:  # its clip was a constant
            state[key.removesuffix("var") + "limit"] = torch.tensor(10.0)
    if algo == "gail":  # it kept no copy of its first policy, so the latest stands in
        saved["state"]["anchor"] = saved["state"]["agent"]
    script = saved.get("script")
    script = None if not script or _is_an_unchanged_copy(script) else script
    unknown = {"code": None, "demos_checksum": None}
    return saved | unknown | {"format_version": 2, "script": script, "rng": saved["rng"]["cpu"]}
