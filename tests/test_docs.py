"""The commands in the docs run, and the names and links in them exist."""

import functools
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tyro

from tests.helpers import ROOT, shell, tiny

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("benchmarks/*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
MY_ENVS = "import gymnasium, tests.envs\ngymnasium.register('Thing-v0', lambda size: tests.envs.Counter(size))"
MY_ENVS += "\npilot = lambda observation: 0"
EXTRAS = {
    "Atari": "ale_py",
    "pong": "ale_py",
    "MazeS2": "pyglet",
    "walker-walk": "shimmy",
    "benchmarks.speed": "envpool",
    "Bipedal": "Box2D",
}
EXTRAS |= {"scripted land": "Box2D", "scripted roll": "gymnasium_robotics"}
EXTRAS |= {".onnx": "onnxscript", ".png": "matplotlib"}


def source(*patterns):
    return "\n".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))


@each_page
def test_names_flags_and_links_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    code, tests = (
        source("common.py", "algos/**/*.py", "support/**/*.py", "tools/*.py", "benchmarks/**/*.py"),
        source("tests/*.py"),
    )
    for name in re.findall(r"`([\w/]+\.py)`", text):
        folders = (".", "algos", "support", "tools", "benchmarks", "benchmarks/scoreboard")
        shipped = any((ROOT / folder / name).exists() for folder in folders)
        assert shipped or f"Save this as `{name}`" in text or name in ("mine.py", "script-copy.py"), name
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests, name
    for name in re.findall(r"(?<!\w)`(?!test_|common\.py)(?:common\.)?([A-Za-z]\w*)`", text):
        defined = page.name in ("questions.md", "choosing.md")
        assert re.search(rf"(def|class) {name}\b", code) if defined else "_" not in name or name in code, name
    for flag in re.findall(r"[` ]--(?:no-)?([a-z][a-z-]+)", text):
        assert flag in ("help", "slow", "logdir", "deps") or f"{flag.replace('-', '_')}: " in code, flag
    for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", text):
        target = page.parent / file
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub("[,']", "", title.lower()).replace(" ", "-") for title in titles], anchor


def unindented(text):
    return "\n" + "".join(line.strip() + "\n" for line in text.splitlines())


@pytest.mark.parametrize("script", ["gail", "ppo_lstm"])
def test_a_walkthroughs_excerpts_are_its_scripts_lines(script):
    page = (ROOT / f"docs/walkthrough-{script.replace('_', '-')}.md").read_text("utf-8")
    excerpts = re.findall(r"```python\n(.*?)```", page.partition("## Exercises")[0], re.DOTALL)
    assert len(excerpts) >= 7
    for excerpt in excerpts:
        assert unindented(excerpt) in unindented(source(f"algos/{script}.py")), excerpt


def test_the_exercise_on_forget_gates_shows_what_it_says(monkeypatch, capsys):
    program = re.findall(r"```python\n(.*?)```", source("docs/walkthrough-ppo-lstm.md"), re.DOTALL)[-1]
    exec(program, {})
    monkeypatch.setattr("torch.linspace", lambda *_: 0)
    exec(program, {})
    as_shipped, without_bias = map(float, capsys.readouterr().out.split())
    assert as_shipped > 100 * without_bias > 0


def test_the_benchmarks_index_names_every_file():
    assert all(f"| `{path.name}` |" in source("benchmarks/README.md") for path in ROOT.glob("benchmarks/*.py"))


def run_script(path, argv, monkeypatch):
    """At a tiny size. The sizes come last, so that they win."""
    script = importlib.import_module(path.removesuffix(".py").replace("/", "."))
    if hasattr(script, "train") and not {"--evaluate", "--resume"} & set(argv):
        sizes = tiny(script)
        argv += [f"--{k.replace('_', '-')}={v}" for k, v in sizes.items() if "env_" not in k and v is not True]
    if "--keys" in argv:  # the player closes the window at once
        pygame = importlib.import_module("pygame")
        monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
        monkeypatch.setattr(pygame.event, "get", lambda: [pygame.event.Event(pygame.QUIT)])
    if re.search("--video|Maze", " ".join(argv)):  # two users of OpenGL cannot share a process
        status, _, err = shell(script, *argv)
        assert (status, err) == (0, "")
    else:
        monkeypatch.setattr(sys, "argv", [path, *argv])
        script.main()


def run_module(name, argv, monkeypatch):
    """A benchmark's flags are parsed, but it measures nothing."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [name, *argv])
        patch.setattr(tyro, "cli", lambda f, cli=tyro.cli: cli(functools.wraps(f)(lambda *_, **__: None)))
        patch.delitem(sys.modules, name, raising=False)
        runpy.run_module(name, run_name="__main__")


@pytest.mark.slow
@each_page
def test_commands_run(page, monkeypatch):
    if page.name in ("tutorial.md", "study.md"):
        pytest.skip("test_tutorial.py and test_cluster.py run them")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_envs.py").write_text(MY_ENVS)
    np.savez("theirs.npz", obs=np.zeros((3, 4)), acts=[0, 1, 0], dones=[0, 0, 1])
    Path("log.csv").write_text("tick,x,v,angle,spin,push\n0,0,0,0,0,1\n1,0,0,0,0,0\n")
    monkeypatch.delitem(sys.modules, "my_envs", raising=False)
    for line in "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)).splitlines():
        program, *argv = shlex.split(line)
        if any(word in line and not importlib.util.find_spec(package) for word, package in EXTRAS.items()):
            continue
        if program == "python" and argv[0] == "-m":
            run_module(argv[1], argv[2:], monkeypatch)
        elif program == "python":
            run_script(argv[0], argv[1:], monkeypatch)
        elif program == "diff":
            assert subprocess.run([program, *argv], cwd=ROOT, capture_output=True).returncode == 1
        elif program == "sudo":  # CI installs the same
            assert set(argv[2:]) <= set(re.split(r"[\s()]", (ROOT / ".ci/run").read_text("utf-8")))
        else:  # CI runs the README's test command, and test_install.py starts its job
            assert line.rpartition(" && ")[0] + " && .venv/bin/pytest" in (ROOT / ".ci/run").read_text("utf-8")
    if page.name == "tools.md" and importlib.util.find_spec("onnxscript"):  # its programs use those commands' files
        for program in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            exec(program, {})
