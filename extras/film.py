"""For --video: play the evaluation's episodes again, and film them."""

import contextlib
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np

from . import notice, require

FILM_BYTES = 250e6  # of frames, which are held in memory
_EGL = "Without a screen, OpenGL needs EGL (on Debian: apt install libegl1 libegl-mesa0 libgl1-mesa-dri)."


@contextlib.contextmanager
def _drawing_env(make_env: Callable) -> Iterator[Any]:
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")
    with make_env(render_mode="rgb_array") as env:
        renderer = getattr(env.unwrapped, "mujoco_renderer", None)
        if renderer and not any("camera" in name for name in env.spec.kwargs):  # the default camera loses the robot
            model = env.unwrapped.model
            cameras = [model.camera(number).name for number in range(model.ncam)]
            if "track" in cameras and renderer.camera_id == -1:
                renderer.camera_id = cameras.index("track")
        yield env


def check(make_env: Callable, path: str) -> None:
    """Refuse a film that could not be made. `make_env` takes the env's keywords."""
    suffix = Path(path).suffix
    require(suffix in (".gif", ".mp4"), f"--video is {path}; its name must end in .gif or .mp4.")
    require(suffix == ".gif" or importlib.util.find_spec("imageio_ffmpeg"), "MP4 needs: pip install imageio-ffmpeg")
    with _drawing_env(make_env) as env:
        env.reset()
        try:
            frame = env.render()
        except Exception as error:  # each of OpenGL's bindings has errors of its own
            advice = _EGL if "gl" in repr(error).lower() else ""
            raise ValueError(f"Cannot film {env.spec.id}: {error!r}. {advice}") from error
        require(np.ndim(frame) == 3, f"Cannot film {env.spec.id}: it draws no frames.")


def film(make_env: Callable, play: Callable, path: str) -> bytes:
    """The file's content. `play(env, watch=f)` plays the episodes, and calls f after each step."""
    frames: list[np.ndarray] = []
    steps = itertools.count()

    def is_full() -> bool:
        return bool(frames) and len(frames) * frames[0].nbytes > FILM_BYTES

    def draw(_: Any) -> None:
        if next(steps) % skip == 0 and not is_full():
            frames.append(np.array(env.render()))

    with _drawing_env(make_env) as env:
        fps = env.metadata.get("render_fps") or 30
        skip = math.ceil(fps / 30)  # drawing is slow, so film at most 30 frames a second
        play(env, watch=draw)
    if is_full():
        notice(f"the film stops after {len(frames)} frames ({FILM_BYTES / 1e6:g} MB). Smaller ones go further.")
    suffix = Path(path).suffix
    options: Any = {"fps": fps / skip} if suffix == ".mp4" else {"duration": 1000 * skip / fps, "loop": 0}
    return iio.imwrite("<bytes>", frames, extension=suffix, **options)
