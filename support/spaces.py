"""The edge between an env's own spaces and the flat observations and actions that the scripts know."""

import dataclasses
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, flatdim, flatten
from numpy.lib import recfunctions

from .errors import InputError, require
from .masks import MaskWatch
from .rounding import RoundingWatch

Shape = tuple[Any, ...]  # of an observation: each image's (C, H, W), and last the number of other values
Keys = tuple[Any, ...]  # that lead to one part of a Dict or Tuple

MOST_OPTIONS = 100_000  # of a discrete space
LEAST_IMAGE_SIDE = 16
LARGEST_BOUND = 1e18  # of an action; larger ones stand for infinity


@dataclasses.dataclass
class ActionUnits:
    """The env's action is offset + scale * the policy's."""

    offset: np.ndarray  # [A]
    scale: np.ndarray  # [A]


class Edge(gym.Wrapper):
    """Adapts an env to the scripts.

    An observation becomes one row [D]: its images, and then the rest. `obs_shape` gives those parts. The row is of
    float32, or of bytes if it holds nothing but images of bytes.

    The policy's actions are a Box [A] in which [-1, 1] spans any finite bounds, or a MultiDiscrete [A] from 0.
    `step` takes the env's own actions, which `to_env` makes of them.
    """

    def __init__(self, env: gym.Env, cnn: bool = True) -> None:
        super().__init__(env)
        self.env_observation_space = cast(Any, env.observation_space)
        self.env_action_space = cast(Any, env.action_space)
        _require_usable(env.observation_space, env.action_space)
        self.parts = parts_of(env.observation_space)

        self.images = _find_images(self.parts) if cnn else {}
        self.order = _images_first(self.images, flatdim(env.observation_space))  # [D]
        image_shapes = [places.shape for places in self.images.values()]
        pixels = sum(places.size for places in self.images.values())
        self.obs_shape: Shape = (*image_shapes, len(self.order) - pixels)

        byte_pixels = sum(places.size for keys, places in self.images.items() if self._is_of_bytes(keys))
        self.obs_dtype = np.uint8 if byte_pixels == len(self.order) else np.float32
        self.is_nested = env.observation_space.shape is None  # as a Dict or Tuple is
        self.record_type = _record_type(self.parts) if self.is_nested and byte_pixels else None

        self.action_bounds = _action_bounds(env.action_space)  # [2, A], in the env's units
        self.action_units = _action_units(env.action_space, self.action_bounds)
        self.rounding: RoundingWatch | None = None  # one copy of an env gets it
        self.masks: MaskWatch | None = None  # likewise

    def _is_of_bytes(self, keys: Keys) -> bool:
        return self.parts[keys].dtype == np.uint8

    def layout(self) -> dict[str, Any]:
        """What a saved policy must match. saved_spaces.py makes the spaces again from it."""
        return {
            "observations": [_describe(keys, part) for keys, part in self.parts.items()],
            "actions": [_describe((), self.action_space)],
            "action_bounds": self.action_bounds,
            "obs_shape": self.obs_shape,
            "images": [(keys, self._is_of_bytes(keys)) for keys in self.images],
        }

    # ---- Observations

    def observation(self, obs: Any) -> np.ndarray:
        """One of the env's observations as the policy's. Always a new array, since an env may reuse its own."""
        if isinstance(self.observation_space, Box) and not self.images:
            return np.array(obs, np.float32).reshape(self.obs_shape)
        for keys, part in self.parts.items():
            _require_kept_by_flatten(_part_at(obs, keys), part)
        flat = cast(np.ndarray, flatten(self.observation_space, obs))
        return self.arrange(flat.reshape(len(self.order)))

    def arrange(self, flat: np.ndarray) -> np.ndarray:
        """Observations [..., D] in Gymnasium's flat order, as the policy's rows."""
        return flat.take(self.order, axis=-1).astype(self.obs_dtype, copy=False)

    def recorded_observation(self) -> np.ndarray:
        """The latest observation as demonstrations hold it: the env's own, but a Dict or Tuple flat.

        If one holds an image of bytes, it is a record with a field for each part, so that the bytes stay bytes.
        """
        if not self.is_nested:
            obs = np.array(self.last_observation)
            return obs.astype(np.float32) if obs.dtype == np.float64 else obs
        flat = np.array(flatten(self.observation_space, self.last_observation), np.float32)
        if self.record_type:
            return recfunctions.unstructured_to_structured(flat, self.record_type)
        return flat

    # ---- Actions

    @property
    def policy_action_space(self) -> Any:
        """The env's actions in the policy's units."""
        low, high = self.from_env(self.action_bounds)
        if isinstance(self.env_action_space, Box):
            return Box(low, high)
        return MultiDiscrete(high + 1)

    def fit_action_units(self, actions: np.ndarray) -> None:
        """Where no bounds give an action its units, take them from an expert's actions [M, A], such as 1,000 ± 20."""
        units = self.action_units
        is_infinite = abs(self.action_bounds) >= LARGEST_BOUND  # [2, A]
        if not is_infinite.any():
            return
        has_no_bound = is_infinite.all(0)
        # A single bound must keep its place among the policy's actions, since the networks have been told of it.
        # Scaling keeps that of a bound which lies at the offset, as in [0, ∞).
        has_one_bound = is_infinite.sum(0) == 1
        has_bound_at_offset = (self.action_bounds == units.offset).any(0)
        may_scale = has_no_bound | (has_one_bound & has_bound_at_offset)
        units.offset = np.where(has_no_bound, actions.mean(0, dtype=float), units.offset)
        spread = np.sqrt(np.square(actions - units.offset).mean(0))
        has_spread = spread > 1e-6 * abs(units.offset)  # more than its rounding
        units.scale = np.where(may_scale & has_spread, spread, units.scale)

    def to_env(self, actions: np.ndarray, units: ActionUnits | None = None) -> np.ndarray:
        """The policy's actions [N, A] as members of the env's space. A trained policy brings its own `units`."""
        space = self.env_action_space
        units = units or self.action_units
        actions = units.offset + units.scale * actions
        if isinstance(space, Box):
            if space.dtype.kind != "f":
                actions = actions.round()
            actions = actions.clip(*self.action_bounds)
        return actions.astype(space.dtype).reshape(-1, *space.shape)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the env's actions as the policy's [N, A]."""
        flat = actions.reshape(len(actions), -1)
        dtype = np.float32 if isinstance(self.env_action_space, Box) else np.int64
        units = self.action_units
        return ((flat - units.offset) / units.scale).astype(dtype)

    # ---- Playing

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        """Start an episode. The env's own observation and info stay in `last_observation` and `last_info`."""
        try:
            self.last_observation, self.last_info = self.env.reset(seed=seed, options=options)
        except Exception:
            if seed is None or seed < 2**31:
                raise
            return self.reset(seed=seed // 2, options=options)  # some simulators take only 31 bits
        return self.observation(self.last_observation), dict(self.last_info)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Take one of the env's own actions."""
        if self.masks and not self.masks.is_done:
            self.masks.see(self.last_observation, self.last_info, action)
        self.last_observation, reward, terminated, truncated, self.last_info = self.env.step(action)
        obs = self.observation(self.last_observation)
        if self.rounding and not self.rounding.is_done:
            self.rounding.see(self._readings(self.last_observation))
        reward = float(as_scalar(reward))
        terminated = bool(as_scalar(terminated))
        truncated = bool(as_scalar(truncated))
        return obs, reward, terminated, truncated, dict(self.last_info)

    def _readings(self, obs: Any) -> list[Any]:
        """The parts of an observation that are arrays of numbers, but no images."""
        boxes = [keys for keys, part in self.parts.items() if isinstance(part, Box)]
        return [_part_at(obs, keys) for keys in boxes if keys not in self.images]


def as_scalar(x: Any) -> Any:
    """An env's reward or flag, which may come in a list or an array. Python itself takes [False] for true."""
    if isinstance(x, (bool, float)):
        return x
    return np.asarray(x).item()


def parts_of(space: Any) -> dict[Keys, Any]:
    """The innermost spaces by their keys, in the order in which Gymnasium flattens them."""
    if isinstance(space, gym.spaces.Dict):
        children: dict = dict(space.items())
    elif isinstance(space, gym.spaces.Tuple):
        children = dict(enumerate(space))
    else:
        return {(): space}
    parts = {}
    for key, child in children.items():
        for keys, part in parts_of(child).items():
            parts[key, *keys] = part
    return parts


def _part_at(obs: Any, keys: Keys) -> Any:
    for key in keys:
        obs = obs[key]
    return obs


def _require_usable(observations: Any, actions: Any) -> None:
    for space in (observations, actions):
        kind = f"{type(space).__module__}.{type(space).__name__}"
        require(isinstance(space, gym.Space), f"The env has a {kind} for a space. Use those of gymnasium.spaces.")
    require(observations.is_np_flattenable, f"Observations {observations} cannot be flattened. Wrap the env.")
    is_known = isinstance(actions, Box | Discrete | MultiDiscrete | MultiBinary)
    require(is_known, f"Cannot take actions {actions}: use Box or discrete ones.")
    for part in [*parts_of(observations).values(), actions]:
        if isinstance(part, Discrete | MultiDiscrete):
            require(flatdim(part) <= MOST_OPTIONS, f"{part} has too many options: the limit is {MOST_OPTIONS:,}.")


def _require_kept_by_flatten(value: Any, part: Any) -> None:
    """Gymnasium's `flatten` would drop an integer's fractions in silence, and take the option -1 for the last."""
    if isinstance(part, Discrete | MultiDiscrete):
        counts = part.n if isinstance(part, Discrete) else part.nvec
        is_outside = (value < part.start) | (value >= part.start + counts)
        if is_outside.any():
            raise InputError(f"The env gave the observation {value}, which is not in its {part}.")
    holds_integers = isinstance(part, Box | MultiBinary) and part.dtype.kind != "f"
    if holds_integers and np.asarray(value).dtype.kind == "f":
        require(np.all(np.mod(value, 1) == 0), f"The env gave fractions for {part}. Declare it as float32.")


def _describe(keys: Keys, space: Any) -> dict[str, Any]:
    names = ("shape", "n", "nvec", "start", "max_length", "character_list")
    return {"keys": keys} | {name: getattr(space, name) for name in names if hasattr(space, name)}


def _record_type(parts: dict[Keys, Any]) -> np.dtype:
    """A NumPy record with a field for each part."""
    fields = []
    for keys, part in parts.items():
        name = "/".join(map(str, keys))
        fields.append((name, part.dtype, (flatdim(part),)))
    return np.dtype(fields)


# ---- Images


def _channels_first(image: np.ndarray) -> np.ndarray:
    """As [..., C, H, W]. The channels are on whichever side has fewer."""
    if image.ndim == 2:
        return image[None]
    if image.shape[-3] < image.shape[-1]:
        return image
    return np.moveaxis(image, -1, -3)


def _is_image(part: Any, is_whole_observation: bool) -> bool:
    if not isinstance(part, Box) or len(part.shape) not in (2, 3, 4):
        return False
    if part.dtype.kind != "f" and part.high.max() < 255:  # small integers are codes, as in MiniGrid
        return False
    if is_whole_observation and part.dtype == np.uint8 and len(part.shape) < 4:  # of any size
        return True
    if len(part.shape) == 2 and part.low.min() < 0:  # a table of readings
        return False
    *_, height, width = _channels_first(part.low).shape
    return min(height, width) >= LEAST_IMAGE_SIDE


def _find_images(parts: dict[Keys, Any]) -> dict[Keys, np.ndarray]:
    """By each image's keys, its places [C, H, W] in the flattened observation. Images of bytes come first."""
    of_bytes: dict[Keys, np.ndarray] = {}
    others: dict[Keys, np.ndarray] = {}
    start = 0
    for keys, part in parts.items():
        if _is_image(part, is_whole_observation=not keys):
            places = start + np.arange(flatdim(part)).reshape(part.shape)
            places = _channels_first(places)
            places = places.reshape(-1, *places.shape[-2:])  # stacked frames are more channels
            images = of_bytes if part.dtype == np.uint8 else others
            images[keys] = places
        start += flatdim(part)
    return of_bytes | others


def _images_first(images: dict[Keys, np.ndarray], size: int) -> np.ndarray:
    """For each value of the policy's row, its place in the flattened observation."""
    is_pixel = np.zeros(size, bool)
    for places in images.values():
        is_pixel[places] = True
    pixels = [places.ravel() for places in images.values()]
    return np.concatenate([*pixels, np.flatnonzero(~is_pixel)])


# ---- Actions


def _action_bounds(space: Any) -> np.ndarray:
    """The least and the greatest value [2, A] of each part of an action."""
    if isinstance(space, Box):
        return np.array([space.low.ravel(), space.high.ravel()], float)
    if isinstance(space, MultiBinary):
        space = MultiDiscrete(np.full(space.shape, 2))
    counts = space.n if isinstance(space, Discrete) else space.nvec
    first = np.ravel(space.start).astype(int)
    last = first + np.ravel(counts).astype(int) - 1
    return np.stack([first, last])


def _action_units(space: Any, bounds: np.ndarray) -> ActionUnits:
    """Those in which [-1, 1] spans finite bounds, and discrete options count from 0."""
    low, high = bounds
    if not isinstance(space, Box):
        return ActionUnits(low, np.ones_like(low))
    is_bounded = (abs(bounds) < LARGEST_BOUND).all(0)
    nearest_to_zero = np.clip(0, low, high)
    low = np.where(is_bounded, low, nearest_to_zero - 1)  # so an unbounded action keeps its scale
    high = np.where(is_bounded, high, nearest_to_zero + 1)
    offset = (low + high) / 2
    scale = np.where(low < high, (high - low) / 2, 1)
    return ActionUnits(offset, scale)
