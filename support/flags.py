"""The flags that all scripts share, and the checks on their values."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Annotated, Literal, get_args, get_type_hints

import gymnasium as gym
from gymnasium.spaces import Box

from .errors import require

# `check` holds a flag to the rule in its type.
Count = Annotated[int, "1 or more", lambda x: x >= 1]
Whole = Annotated[int, "0 or more", lambda x: x >= 0]
Positive = Annotated[float, "above 0", lambda x: x > 0]
NonNegative = Annotated[float, "0 or more", lambda x: x >= 0]
Fraction = Annotated[float, "from 0 to 1", lambda x: 0 <= x <= 1]
_RULED_TYPES = (Count, Whole, Positive, NonNegative, Fraction)

# These say what one command is to do, and where. No later command inherits them.
COMMAND_FLAGS = {"run_dir", "resume", "evaluate", "save_demos", "video", "overwrite"}
# A run's length is in env steps, or for a clone in epochs or updates.
LENGTH_FLAGS = {"total_timesteps", "epochs", "updates"}


@dataclasses.dataclass
class RunArgs:
    """The flags of every script."""

    env_id: str = "CartPole-v1"  # a Gymnasium id, module:ID to import a module first, or module:Class
    env_kwargs: str = "{}"  # a JSON object, passed to the env
    vector: Literal["sync", "async", "envpool"] = "sync"  # step the envs in turn, in a process each, or in EnvPool
    cnn: bool = True  # --no-cnn takes nothing in an observation for an image
    seed: Whole = 1  # fixes a run on the CPU
    device: str = "auto"  # cpu, cuda[:i] or mps; auto takes CUDA for a large network, such as a CNN
    torch_threads: Count = 1  # more only slow a small network down
    run_dir: str | None = None  # where to write, if not in runs/<env>__<script>__<seed>__<time>
    resume: str | None = None  # go on with this run
    init_from: str | None = None  # start from this run's policy and observation statistics
    evaluate: str | None = None  # score this run, without training
    eval_episodes: Whole = 10  # episodes in an evaluation
    eval_every: Whole = 0  # also evaluate this often, and keep best.pt
    eval_sample: bool = False  # sample continuous actions in an evaluation, as discrete ones are; not their mean
    eval_greedy: bool = False  # take the most likely of discrete actions; --eval-sample overrides this
    eval_max_steps: Count = 10_000  # cut an evaluation episode here, if the env has no time limit
    save_demos: str | None = None  # record --eval-episodes more episodes as demonstrations (.npz)
    video: str | None = None  # film the evaluation's episodes (.gif or .mp4)
    overwrite: bool = False  # let those two replace a file

    def __post_init__(self) -> None:
        advice = 'Give its id. To get one: gymnasium.register("Mine-v0", MyEnv, max_episode_steps=...)'
        require(isinstance(self.env_id, str), f"env_id is {self.env_id!r}. {advice}")
        if isinstance(self.env_kwargs, dict):  # from Python
            self.env_kwargs = json.dumps(self.env_kwargs)

    def samples(self, actions: gym.Space) -> bool:
        """Whether the finished policy does. The most likely discrete action can wait, or push at a wall, for ever."""
        if self.eval_sample:
            return True
        is_discrete = not isinstance(actions, Box)
        return is_discrete and not self.eval_greedy


@dataclasses.dataclass
class DemoArgs(RunArgs):
    """The flags of every script that imitates."""

    demos: str | None = None  # the demonstrations, if not algos/demos/<env-id>.npz
    num_demos: Whole = 0  # use the first N episodes; 0 uses all
    demo_subsample: Count = 1  # learn from every Kth step of the demonstrations
    max_demo_gb: Positive = 32.0  # refuse a file that unpacks to more gigabytes than this


def flag_name(name: str) -> str:
    """As it is typed: env_id is --env-id."""
    return "--" + name.replace("_", "-")


def check(args: RunArgs) -> None:
    """Refuse values and combinations that cannot work."""
    _check_ranges(args)
    require("" not in (args.resume, args.init_from, args.evaluate), "A flag names a run, but its path is empty.")
    if args.evaluate:
        require(not args.resume and not args.init_from, "--evaluate takes no --resume or --init-from.")
    if args.eval_every or args.save_demos or args.video:
        require(args.eval_episodes, "--eval-every, --save-demos and --video need --eval-episodes.")
    require_new_recordings(args)


def _check_ranges(args: RunArgs) -> None:
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        for kind in (hint, *get_args(hint)):  # the hint may be a union, such as `Count | None`
            if kind in _RULED_TYPES and value is not None:
                _, rule, holds = get_args(kind)
                require(math.isfinite(value) and holds(value), f"{flag_name(name)} is {value}; it must be {rule}.")


def require_new_recordings(args: RunArgs) -> None:
    """Refuse a --save-demos or --video that would replace a file, unless the user has asked for that."""
    for path in (args.save_demos, args.video):
        if path and not args.overwrite:
            require(not Path(path).expanduser().exists(), f"{path} exists. To replace it: --overwrite")
