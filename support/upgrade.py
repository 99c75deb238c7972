"""The only code that knows of the past. It brings an older checkpoint into today's format as it is loaded.

Releases 0.1 and 0.2 wrote format 1, and release 0.3 wrote format 2. Their results are upgraded here too.
"""

import hashlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from . import identity, sources

Saved = dict[str, Any]  # what a checkpoint holds

# Flags that some runs lack, with the values that those were trained by.
_LATER_FLAGS = {"gail_sac": {"mixup": False, "expert_share": 0.0}}
# The flags that a script's `act` read, before a checkpoint said so.
_ACTING_FLAGS = {
    "bc_flow": "action_steps",
    "tdmpc2": "gamma horizon num_elites num_prior_samples num_samples plan plan_iterations temperature",
}
# How the SHA-256 of each script of releases 0.2 and 0.3 begins.
_RELEASED_SCRIPTS = {
    # 0.2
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
    # 0.3
    "3aa4bc2b97af949a",
    "ea7606dac1c90ede",
    "5f6fa106a7e8cd44",
    "1e0d9b928ff3f08c",
    "65b6861f5d2d1a4e",
    "a37885d4da8061b1",
    "8386ffe6b1db9f00",
    "b10e972e8f094973",
    "2bad18a0aca93ea1",
    "45e7a03a40340e3f",
    "dff8a1f1d9147b59",
    "cd90eec479546fb4",
    "68129b14c6a15527",
}


def upgrade(saved: Saved) -> Saved:
    """A checkpoint of any format as one of today's. Its `format_version` still says what the file has."""
    if saved["format_version"] == 1:
        _from_format_1(saved)
    if saved["format_version"] <= 2:
        _from_format_2(saved)
    return saved


def upgrade_result(result: dict[str, Any], path: Path, load_checkpoint: Callable) -> dict[str, Any]:
    """A result from before identities gets one, from what it and the files beside it recorded."""
    if "identity" in result:
        return result
    checkpoint = path.with_name("checkpoint.pt") if path.name == "result.json" else path.with_suffix(".pt")
    copy = path.with_name("script-copy.py")
    if checkpoint.exists():
        recorded = load_checkpoint(checkpoint)["identity"]
    else:
        code = copy.read_text("utf-8") if copy.exists() else None
        recorded = _identity_by_the_record(result | {"code": code})
    evaluated = result["args"].get("evaluate")
    if evaluated:  # it recorded its own seed and not its run's, so only the run's path tells which policy it scored
        return result | {"identity": recorded | {"seed": None}, "overrides": {"run": evaluated}}
    return result | {"identity": recorded, "overrides": {}}


def adapt(saved: Saved, parts: dict[str, Any], is_resumed: bool) -> dict[str, bool]:
    """Give the networks the layers that the run's weights are for. Returns what its later checkpoints must say too."""
    if _lacks_the_runs_layer_norm(parts["agent"], saved["state"]["agent"]):
        _give_the_trunk_its_old_layers(parts["agent"], parts.get("optimizer"))
        _leave_the_changes_unread(parts["agent"], saved["state"]["agent"])
        if is_resumed:
            _widen_the_moments(parts["optimizer"], saved["state"]["optimizer"], parts["agent"].trunk.width)
    if "discriminator" in parts and not hasattr(parts["discriminator"], "expects"):
        _drop_the_bilinear_term(saved["state"])
    if _has_another_kind_of_critic(parts["agent"], saved["state"]["agent"]):
        _start_a_new_critic(saved["state"], parts["agent"])
    if not saved.get("has_old_cnns"):
        return {}
    for part in parts.values():
        if isinstance(part, nn.Module):
            part.apply(_give_cnns_their_old_layers)
    return {"has_old_cnns": True}


def move_training_state(saved: Saved, parts: dict[str, Any], args: Any) -> None:
    """Scripts kept state of their own among their optimiser's settings. Put it where this script looks for it."""
    _restore_learned_noise(saved, args)
    if "guard" in parts:
        _move_the_guards_fraction(saved)


def _restore_learned_noise(saved: Saved, args: Any) -> None:
    """A run that faded its σ kept the learned one in its optimiser. Further training starts from that."""
    policy_group = _first_group(saved)
    if args.evaluate or "learned_log_std" not in policy_group:
        return
    if args.resume and args.total_timesteps <= saved["args"]["total_timesteps"]:  # it only ends what it began
        return
    saved["state"]["agent"]["log_std"] = torch.tensor(policy_group.pop("learned_log_std"))


def _first_group(saved: Saved) -> dict[str, Any]:
    """The settings of the optimiser's first group of weights."""
    optimizer = saved["state"].get("optimizer", {})
    return optimizer.get("param_groups", [{}])[0]


def _move_the_guards_fraction(saved: Saved) -> None:
    """The fraction of the learning rate that a policy got was a key of its optimiser."""
    policy_group = _first_group(saved)
    if "share" in policy_group:
        saved["state"]["guard"] = {"fraction": torch.tensor(float(policy_group.pop("share")))}


def _give_cnns_their_old_layers(module: nn.Module) -> None:
    """In format 1, all strides were 2, and there was no LayerNorm."""
    for cnn in getattr(module, "cnns", []):
        cnn[0].stride = (2, 2)
        cnn[4].stride = (2, 2)
        cnn[-1] = nn.Identity()


# ---- Recurrent policies up to format 2 had a LayerNorm and ReLUs, and did not read the readings' changes


def _lacks_the_runs_layer_norm(agent: Any, weights: dict[str, Any]) -> bool:
    """A copy of an old script has it, and needs no help."""
    has_todays_trunk = hasattr(getattr(agent, "trunk", None), "change")
    key = "trunk.encoder.1.weight"
    return has_todays_trunk and key in weights and key not in agent.state_dict()


def _give_the_trunk_its_old_layers(agent: Any, optimizer: Any) -> None:
    encoder = agent.trunk.encoder
    last_weights = list(encoder.parameters())[-1]
    encoder[1] = nn.LayerNorm(agent.trunk.width, device=last_weights.device)
    encoder.append(nn.ReLU())
    agent.actor[1] = nn.ReLU()
    if hasattr(agent, "critic"):
        agent.critic[1] = nn.ReLU()

    trained = optimizer.param_groups[0]["params"] if optimizer else []
    for place, weights in enumerate(trained):
        if weights is last_weights:  # the saved moments are in this order
            trained[place + 1 : place + 1] = encoder[1].parameters()


def _leave_the_changes_unread(agent: Any, weights: dict[str, Any]) -> None:
    """They are clipped to 0, and the layers that read them get weights of 0."""
    if "trunk.change.stats.limit" in weights:  # the run has been saved since
        return
    agent.trunk.change.stats.clip_at(0)
    for key, own in agent.state_dict().items():
        if key.startswith("trunk.change."):
            weights[key] = own
        elif key in weights:
            weights[key] = _widened(weights[key], own, agent.trunk.width)


def _drop_the_bilinear_term(state: dict[str, Any]) -> None:
    """Its weight and bias were the last of gail_lstm.py's discriminator. A resumed run learns to do without them."""
    if "expects.weight" not in state.get("discriminator", {}):
        return
    del state["discriminator"]["expects.weight"]
    del state["discriminator"]["expects.bias"]
    optimizer = state["disc_optimizer"]
    places = optimizer["param_groups"][0]["params"]
    for _ in ("weight", "bias"):
        optimizer["state"].pop(places.pop(), None)


def _widen_the_moments(optimizer: Any, saved: dict[str, Any], width: int) -> None:
    trained = [weights for group in optimizer.param_groups for weights in group["params"]]
    for place, moments in saved["state"].items():
        for name in ("exp_avg", "exp_avg_sq"):
            moments[name] = _widened(moments[name], trained[place], width)


def _widened(old: torch.Tensor, new: torch.Tensor, width: int) -> torch.Tensor:
    """A matrix with as many columns as the new one. The changes follow the encoder's `width` features."""
    if old.ndim != 2 or old.shape == new.shape:
        return old
    zeros = old.new_zeros(len(old), new.shape[1] - old.shape[1])
    return torch.cat([old[:, :width], zeros, old[:, width:]], 1)


# ---- Up to format 2, SAC's critics gave one number, in the units of the env's rewards


def _has_another_kind_of_critic(agent: Any, weights: dict[str, Any]) -> bool:
    """A copy of an old script has the old kind too."""
    return "critic_target.0.weight" in weights and "critic.updates" in agent.state_dict()


def _start_a_new_critic(state: dict[str, Any], agent: Any) -> None:
    """The policy stays, and waits while the new critic learns from the run's buffer. α was in the old units too."""
    of_the_critic = ("critic", "log_alpha")
    policy = {key: weights for key, weights in state["agent"].items() if not key.startswith(of_the_critic)}
    state["agent"] = agent.state_dict() | policy
    del state["critic_optimizer"]


# ---- From format 2


def _from_format_2(saved: Saved) -> None:
    """It has no probe, and its actions have the units that the env's bounds give."""
    saved["identity"] = _identity_by_the_record(saved)
    _recognise_the_script(saved)
    saved["probe"] = {"obs": None, "flags": _ACTING_FLAGS.get(saved["algo"], "").split()}
    saved["action_units"] = {}
    saved["has_old_cnns"] = saved.pop("adapt", False)
    if saved["demos_checksum"]:  # keep that of the steps alone, since a few files' last episodes were misread
        saved["demos_checksum"] = saved["demos_checksum"][:2]
    saved["rng"] = {"cpu": saved["rng"]}

    args = saved["args"]
    has_images = len(saved["layout"]["obs_shape"]) > 1
    if saved["algo"] == "gail" and has_images and args.get("target_kl") is None:  # it did not record this default
        args["target_kl"] = 0.03
        saved["identity"]["settings"]["target_kl"] = 0.03


def _identity_by_the_record(saved: Saved) -> identity.Identity:
    """Of the env's code nothing is known, and of the run that this one began from only its path."""
    script = saved.get("script") or f"{saved['algo']}.py"
    code = sources.digest([saved["code"].encode()]) if saved["code"] else None
    plumbing = f"{saved.get('common', 0):08x}"
    args = saved["args"]
    digests = identity.CodeDigests(code, plumbing, env_code=None)
    recorded = identity.make(script, digests, args, saved.get("demos_checksum"))
    recorded["unknown"] = ["env_code", "demos"]  # a resume checks the demonstrations by itself
    recorded["settings"]["init_from"] = args.get("init_from")
    if args.get("demos") and not recorded["demos"]:
        recorded["demos"] = args["demos"]
    return recorded


def _recognise_the_script(saved: Saved) -> None:
    """Today's script of the same name stands for a released one. Any other code is an edited copy, wherever it lay."""
    if saved["code"] is None:
        saved["identity"]["unknown"].append("code")
    elif _is_released(saved["code"].encode()):
        saved["identity"]["unknown"].append("code")
        saved["script"] = None
    elif not saved["script"]:
        saved["script"] = "its script-copy.py"


# ---- From format 1


def _from_format_1(saved: Saved) -> None:
    """The run's spaces stay unknown, but for their sizes, and so do its code and its demonstrations."""
    _add_later_flags(saved)
    for state in saved["state"].values():
        _add_later_statistics(state)
    _upgrade_the_optimizer(saved)
    _upgrade_the_discriminator(saved)
    _upgrade_the_observations(saved)
    if saved["algo"] == "gail":  # a copy of 0.3's script wants its first policy, for which the latest stands in
        saved["state"]["anchor"] = saved["state"]["agent"]
    script = saved.get("script")
    saved["script"] = None if not script or _is_an_unchanged_copy(script) else script
    saved["code"] = None
    saved["demos_checksum"] = None
    saved["rng"] = saved["rng"]["cpu"]


def _is_an_unchanged_copy(script: str) -> bool:
    path = Path(script)
    return path.suffix == ".py" and path.is_file() and _is_released(path.read_bytes())


def _is_released(code: bytes) -> bool:
    digest = hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()
    return digest[:16] in _RELEASED_SCRIPTS


def _add_later_flags(saved: Saved) -> None:
    args = _LATER_FLAGS.get(saved["algo"], {}) | saved["args"]
    args["eval_greedy"] = True
    if "paper" in args:  # its sizes are among the other settings already
        args["paper"] = False
    saved["args"] = args


def _add_later_statistics(state: Any) -> None:
    """RunningMeanStd had one epsilon for all readings, and a constant clip."""
    if not isinstance(state, dict):
        return
    for key in list(state):
        if key.endswith("stats.var"):
            prefix = key.removesuffix("var")
            state.setdefault(prefix + "eps", torch.full_like(state[key], 1e-8))
            state[prefix + "limit"] = torch.tensor(10.0)


def _upgrade_the_optimizer(saved: Saved) -> None:
    """In the PPO scripts, Adam may have had one group of weights, of which the critic's were the last."""
    args = saved["args"]
    uses_ppo = saved["algo"] in ("ppo", "gail", "ppo_lstm", "gail_lstm")
    if not uses_ppo or args.get("critic_learning_rate") is not None:
        return
    args["critic_learning_rate"] = args["learning_rate"]
    optimizer = saved["state"]["optimizer"]
    (group,) = optimizer["param_groups"]
    count = sum(key.startswith("critic.") for key in saved["state"]["agent"])
    policy = group | {"params": group["params"][:-count]}
    critic = group | {"params": group["params"][-count:]}
    optimizer["param_groups"] = [policy, critic]


def _upgrade_the_discriminator(saved: Saved) -> None:
    state = saved["state"]
    if saved["algo"] == "gail_lstm":  # its discriminator had an LSTM of its own. A resumed run trains a new one
        del state["discriminator"]
        del state["disc_optimizer"]
    elif "discriminator" in state:
        state["discriminator"].pop("absorbing", None)  # a constant


def _upgrade_the_observations(saved: Saved) -> None:
    """An observation was a vector [D], or one image [C, H, W]."""
    layout = saved["layout"]
    del layout["actions"]
    shape = layout.pop("observations")
    if len(shape) == 1:
        layout["obs_shape"] = shape
        saved["args"]["cnn"] = shape[0] < 256  # a longer vector may be an image that was flattened
        return
    layout["obs_shape"] = [shape, 0]
    saved["args"]["cnn"] = True
    saved["adapt"] = True
    if saved["algo"] == "gail":
        _merge_the_discriminators_layers(saved)
    for state in saved["state"].values():
        _give_each_pixel_statistics(state, math.prod(shape))
        _rename_the_cnns_layers(state)
        if min(shape[1:]) >= 32:
            _widen_first_kernels(state, channels=shape[0])


def _give_each_pixel_statistics(state: dict, pixels: int) -> None:
    """All pixels had one mean, and each counted as a sample."""
    for key in state:
        if key.endswith("obs_stats.count"):
            state[key] = state[key] // pixels
        elif key.endswith(("obs_stats.mean", "obs_stats.var", "obs_stats.eps")):
            state[key] = state[key].repeat(pixels)


def _rename_the_cnns_layers(state: dict) -> None:
    """A CNN's eight layers stood first in a network, and are now one module of it."""
    has_trunk = any(key.startswith("trunk.") for key in state)
    networks = r"trunk\.encoder" if has_trunk else "actor|critic"
    for key in list(state):
        match = re.fullmatch(rf"({networks})\.(\d+)\.(\w+)", key)
        if match:
            network, layer, name = match.groups()
            place = f"0.cnns.0.{layer}" if int(layer) < 8 else int(layer) - 7
            state[f"{network}.{place}.{name}"] = state.pop(key)


def _widen_first_kernels(state: dict, channels: int) -> None:
    """A large image's first kernel was 3 by 3, as it still is once padded with zeros. So are Adam's moments of it."""
    for key, x in state.items():
        if isinstance(x, dict):
            _widen_first_kernels(x, channels)
        elif isinstance(x, torch.Tensor) and x.shape == (16, channels, 3, 3):
            state[key] = F.pad(x, (2, 2, 2, 2))


def _merge_the_discriminators_layers(saved: Saved) -> None:
    """In gail.py, two linear layers in a row followed its CNN. One does the same, and Adam starts anew on it."""
    state = saved["state"]["discriminator"]
    for key in list(state):
        if key.startswith("features."):
            state[key.replace("features.1", "net.0.cnns.0")] = state.pop(key)
    second = state.pop("net.0.weight")  # [W, W + the rest]
    width = len(second)
    state["net.0.linear.weight"] = second[:, width:]
    state["net.0.linear.bias"] = state.pop("net.0.bias")
    for key in ("net.0.cnns.0.7.weight", "net.0.cnns.0.7.bias"):
        state[key] = second[:, :width] @ state[key]
    saved["state"]["disc_optimizer"]["state"] = {}
