"""Turns a checkpoint of format 1, which releases 0.1 and 0.2 wrote, into one of format 2 as it is loaded."""

import hashlib
from pathlib import Path
from typing import Any

import torch

# Flags that some runs lack, with the values that those were trained by.
_LATER_FLAGS = {"gail": {"expert_stats": False}, "gail_sac": {"mixup": False, "expert_share": 0.0}}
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


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The run's spaces stay unknown, but for their sizes, and so do its code and its demonstrations."""
    algo = saved["algo"]
    args = saved["args"] = _LATER_FLAGS.get(algo, {}) | saved["args"]
    if "paper" in args:  # its sizes are among the other settings already
        args["paper"] = False
    for state in saved["state"].values():
        for key in list(state) if isinstance(state, dict) else []:
            if key.endswith("stats.var"):  # RunningMeanStd had one epsilon for all readings
                state.setdefault(key.removesuffix("var") + "eps", torch.full_like(state[key], 1e-8))
    saved["state"].get("discriminator", {}).pop("absorbing", None)  # a constant
    if algo in ("ppo", "gail") and args.get("critic_learning_rate") is None:
        _give_the_critic_a_group(saved)

    layout = saved["layout"]
    layout["obs_shape"] = layout.pop("observations")
    del layout["actions"]
    script = saved.get("script")
    script = None if not script or _is_an_unchanged_copy(script) else script
    unknown = {"code": None, "demos_checksum": None}
    return saved | unknown | {"format_version": 2, "script": script, "rng": saved["rng"]["cpu"]}
