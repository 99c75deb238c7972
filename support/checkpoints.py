"""Saving a run's networks and optimisers, and loading them for --resume, --evaluate or --init-from."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from . import identity, probe, seeds, sources, upgrade
from .demos import Demos
from .envs import Envs
from .errors import check_finite, require
from .files import ROOT
from .flags import DemoArgs, RunArgs, flag_name
from .plain import to_plain
from .storage import load_checkpoint, write_checkpoint


class Checkpoint:
    """Saves and loads the agent, and any other named parts that have a `state_dict`."""

    def __init__(self, algo: str, args: RunArgs, envs: Envs, /, agent: Any, **parts: Any) -> None:
        self.args = args
        self.envs = envs
        self.agent = agent
        self.parts = {"agent": agent, **parts}
        self.device = next(agent.parameters()).device
        self.demos: Demos | None = None  # a script that imitates sets this
        self.step = 0
        self.seconds = 0.0  # of training

        module = type(agent).__module__
        script = sources.file_of(module)
        script_files = sources.own_code([module])
        env_files = identity.env_files(envs.edge, args.env_id)
        self.code_files = script_files | env_files | sources.PLUMBING_FILES
        self.digests = identity.CodeDigests(
            code=sources.digest_of_files(script_files),
            plumbing=identity.PLUMBING_DIGEST,
            env_code=sources.digest_of_files(env_files),
        )
        metadata = {
            "algo": algo,
            "layout": agent.layout | envs.edge.layout(),
            "action_dtype": envs.edge.action_space.dtype,
        }
        metadata |= _about_the_flags(args) | _about_the_script(algo, script)
        self.metadata = to_plain(metadata)  # what every checkpoint of this run says of it; Run adds the identity
        agent.action_units = envs.edge.action_units  # so that Policy maps its actions rightly in any copy of the env

        self.earlier_run = args.resume or args.evaluate or args.init_from
        self.earlier = load_checkpoint(self.earlier_run) if self.earlier_run else {}
        if self.earlier:  # before the script reads any demonstrations, which must be put into the same units
            self._require_same_layout()
            self._require_the_runs_script()
            self._adopt_action_units()
            upgrade.move_training_state(self.earlier, self.parts, args)
            is_resumed = bool(args.resume) and self.earlier["algo"] == algo  # `load` refuses another script's run
            self.metadata |= upgrade.adapt(self.earlier, self.parts, is_resumed)

    def identity_now(self) -> identity.Identity:
        """The identity that a run from scratch would have, with this code, env, demonstrations and settings."""
        script = self.metadata["script"] or f"{self.metadata['algo']}.py"
        checksum = self.demos.checksum if self.demos else None
        return identity.make(script, self.digests, self.metadata["args"], checksum)

    def save(self, path: Path, **more: Any) -> None:
        """Write the run as it is now, with any more values."""
        sums = [weights.sum().item() for weights in self.agent.parameters()]
        check_finite("the agent, so it was not saved", weights=sums)
        observations = self.demos.obs if self.demos else self.envs.obs
        now = {
            "step": self.step,
            "seconds": self.seconds,
            "demos_checksum": self.demos.checksum if self.demos else None,
            "action_units": to_plain(self.envs.edge.action_units),
            "probe": probe.make(self.agent, observations),
            "rng": seeds.torch_states(self.device),
            "state": {name: part.state_dict() for name, part in self.parts.items()},
        }
        write_checkpoint(path, self.metadata | now | more)

    def load(self, *unchanged: str) -> None:
        """For --resume or --evaluate. A resume may change no --init-* flag, nor any that `unchanged` names."""
        saved = self.earlier
        if self.args.resume:
            self._require_resumable(unchanged)
        for name, part in self.parts.items():
            if name not in saved["state"]:
                continue
            if isinstance(part, nn.Module):
                self._load_module(part, saved["state"][name])
            elif self.args.resume:  # an evaluation needs no optimiser
                part.load_state_dict(saved["state"][name])
        self._require_same_actions()
        self.step = saved["step"]
        self.seconds = saved["seconds"]
        seeds.restore_torch_states(saved["rng"], self.device)
        self.envs.reset(self.step)

    def load_policy(self, *keep_new: nn.Module) -> None:
        """For --init-from: load the agent's weights, except those of `keep_new`, and any that an --init-* flag sets."""
        weights = self.earlier["state"]["agent"] | self._new_weights(keep_new)
        missing, _ = self.agent.load_state_dict(weights, strict=False)
        require(not missing, f"{self.earlier_run} does not fit this script's agent: it has no {', '.join(missing)}.")
        self._require_same_actions()

    def _load_module(self, module: nn.Module, weights: dict[str, Any]) -> None:
        """Only a critic may be on one side alone. No policy acts by one, and a clone has none."""
        missing, unexpected = module.load_state_dict(weights, strict=False)
        unmatched = [name for name in missing + unexpected if not name.startswith("critic.")]
        require(not unmatched, f"{self.earlier_run} and this script differ in their weights: {', '.join(unmatched)}.")

    def _new_weights(self, modules: tuple[nn.Module, ...]) -> dict[str, Any]:
        """By their names in the agent, the weights that --init-from leaves as they are."""
        prefixes = tuple(f"{name}." for name, module in self.agent.named_modules() if module in modules)
        new = {}
        for name, weights in self.agent.state_dict().items():
            is_set_by_a_flag = getattr(self.args, f"init_{name}", None) is not None
            if is_set_by_a_flag or name.startswith(prefixes):
                new[name] = weights
        return new

    def _adopt_action_units(self) -> None:
        for name, values in self.earlier["action_units"].items():
            setattr(self.envs.edge.action_units, name, np.array(values))

    def _require_same_layout(self) -> None:
        for key, own in self.metadata["layout"].items():
            theirs = self.earlier["layout"].get(key, own)
            refusal = f"{self.earlier_run} does not fit this script and env: it has {key} {theirs}, not {own}."
            require(theirs == own, refusal)

    def _require_the_runs_script(self) -> None:
        """A shipped script takes only the runs of shipped scripts. A copy takes any."""
        is_a_copy = self.metadata["script"] is not None
        refusal = f"{self.earlier_run} was made by {self.earlier['script']}, whose code is not ours. Use that code."
        require(is_a_copy or made_by_shipped_code(self.earlier), refusal)

    def _require_resumable(self, unchanged: tuple[str, ...]) -> None:
        saved = self.earlier
        require(saved["algo"] == self.metadata["algo"], f"That is a run of {saved['algo']}.py. Try --init-from.")
        for name, value in self.metadata["args"].items():
            if name.startswith("init_") or name in unchanged:
                require(saved["args"].get(name, value) == value, f"--resume takes no {flag_name(name)}.")
        if self.demos:
            recorded = saved["demos_checksum"] or []  # an old run has less of it, or none
            same_demos = self.demos.checksum[: len(recorded)] == recorded
            require(same_demos, "The demonstrations have changed. Give the run's own, or start anew with --init-from.")

    def _require_same_actions(self) -> None:
        """This code must make the same policy of the weights as the run's did."""
        way_out = "Use the code that trained it. A script is kept in its run's folder, as script-copy.py."
        refusal = f"With this code, the policy of {self.earlier_run} does not act as it did. {way_out}"
        require(probe.agrees(self.agent, self.earlier["probe"], self.earlier["args"]), refusal)


def shipped_script(algo: str) -> Path | None:
    """The file in algos/ that has this name. The name may come from a stranger's checkpoint, so it is never a path."""
    scripts = {path.stem: path for path in ROOT.glob("algos/*.py")}
    return scripts.get(algo)


def made_by_shipped_code(saved: dict[str, Any]) -> bool:
    """Whether the run is of a script in algos/, or of an unchanged copy."""
    if not saved["script"]:
        return True
    shipped = shipped_script(saved["algo"])
    return shipped is not None and saved["code"] == shipped.read_text("utf-8")


def _about_the_script(algo: str, script: Path | None) -> dict[str, Any]:
    """Its path if it is a copy, its code and its commit. The code is compared and copied, but never run."""
    if script is None:
        return {"script": "a notebook", "code": None, "commit": None}
    is_shipped = script == ROOT / f"algos/{algo}.py"
    return {
        "script": None if is_shipped else sources.users_name_for(script),
        "code": script.read_text("utf-8"),
        "commit": sources.commit_of(script),
    }


def _about_the_flags(args: RunArgs) -> dict[str, Any]:
    """The settings. --demos is kept both ways: absolute for another folder, and as it was given for another machine."""
    settings = vars(args).copy()
    if not isinstance(args, DemoArgs) or not args.demos:
        return {"args": settings}
    path = Path(args.demos).expanduser()
    if path.exists():  # it may be a Minari id
        settings["demos"] = path.absolute()
    return {"args": settings, "demos_as_given": args.demos}
