"""Steps a second on CUDA against the same machine's CPU, which is what --device auto follows. Use an idle machine.

pip install ".[atari,control]"
python -m benchmarks.devices
"""

from functools import partial

import numpy as np
import torch
import tyro

from algos import gail, ppo, sac, tdmpc2
from benchmarks.speed import HOPPER, ours
from benchmarks.staleness import script_digest
from benchmarks.sweep import provenance, save

ATARI, CAMERA, DOG = (f"benchmarks.tasks:{name}-v0" for name in ("Atari", "Camera", "dog-run"))
WORK = {  # the script's name and what it trains on, and its rate on a given device
    ("gail", "Hopper"): partial(ours, gail, HOPPER, 12_288),
    ("sac", "Hopper"): partial(ours, sac, HOPPER, 400, learning_starts=0),
    ("tdmpc2", "dog-run"): partial(ours, tdmpc2, DOG, 240, learning_starts=0),
    ("tdmpc2", "dog-run, `--paper`"): partial(ours, tdmpc2, DOG, 20, learning_starts=0, num_steps=2, paper=True),
    ("ppo", "Camera"): partial(ours, ppo, CAMERA, 6144),
    ("ppo", "Pong"): partial(ours, ppo, ATARI, 4096, env_kwargs={"screen_size": 42}, update_epochs=3),
}


def main(repeats: int = 3) -> None:
    """Time each piece of work. The devices take turns."""
    rows = []
    for (script, task), rate in WORK.items():
        rates = np.round([(rate(device="cuda"), rate(device="cpu")) for _ in range(repeats)], 1).tolist()
        rows.append({"script": script, "digest": script_digest(script), "task": task, "rates": rates})
        print(script, task, *rates, flush=True)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    save("devices", provenance() | machine | {"rows": rows})


if __name__ == "__main__":
    tyro.cli(main)
