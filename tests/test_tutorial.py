"""The tutorial's code and commands, run as the page gives them, end in a policy that docks."""

import glob
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, copy_of_the_project
from tests.test_install import install, run

for package in ("onnxscript", "onnxruntime", "matplotlib"):
    pytest.importorskip(package)
pytestmark = pytest.mark.slow
NO_TORCH = "import sys; sys.modules['torch'] = None\n"  # so that importing it fails


def python(*argv):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def result(name):
    return json.loads(Path("runs", name, "result.json").read_text("utf-8"))


def test_the_tutorial():
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    env_code, last_program = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    Path("dock.py").write_text(env_code, "utf-8")
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        program, script, *words = shlex.split(line)
        assert program == "python"
        python(ROOT / script, *(path for word in words for path in glob.glob(word) or [word]))

    docked = re.fullmatch(r"Docked (\d+) times in 100\n", python("-c", NO_TORCH + last_program))
    assert int(docked[1]) >= 85
    clone, gail, ppo = (np.mean(result(f"dock-{name}")["eval_returns"]) for name in ("clone", "gail", "ppo"))
    assert clone < gail < ppo
    assert Path("dock.png").read_bytes().startswith(b"\x89PNG")


def test_the_tools_work_when_installed():
    commands = install(copy_of_the_project())
    Path("mine.py").write_text("def push(observation):\n    return 1\n", "utf-8")
    run(commands / "plainrl-record", "demos.npz", "--env-id", "CartPole-v1", "--controller", "mine:push")
    run(commands / "plainrl-gail", "--demos", "demos.npz", "--total-timesteps", 2048, "--run-dir", "run")
    run(commands / "plainrl-plot", "run")
    run(commands / "plainrl-export", "run", "policy.onnx")
    assert Path("curves.png").exists() and Path("policy.onnx").exists()
