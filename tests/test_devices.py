"""Train, resume, evaluate and record on an accelerator: CUDA where there is one, and a simulated one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import common
from algos import bc_flow, gail, gail_sac, ppo, sac
from tests.helpers import OFF_POLICY, ROOT, SCRIPTS, each, main, record, total, toy, train, weights
from tools.policy import load_policy

SIMULATED = "SIMULATED_DEVICE" in os.environ
if SIMULATED:
    import tests.simulated_device  # noqa: F401
DEVICE = "sim" if SIMULATED else "cuda"
on_device = pytest.mark.skipif(not SIMULATED and not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="this is that process")
def test_this_file_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", __file__]
    env = os.environ | {"SIMULATED_DEVICE": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "1 skipped" in done.stdout, done.stdout + done.stderr


@on_device
@each(SCRIPTS)
@pytest.mark.parametrize(("obs", "actions"), [("float64", "unbounded"), ("channels_last", "multi")])
def test_every_path(script, obs, actions):
    env = toy("Spaces", obs="nested" if script is gail and obs == "channels_last" else obs, actions=actions)
    if script in [*OFF_POLICY, bc_flow]:
        env = toy("Spaces", obs="nested" if obs == "channels_last" else obs, actions="lopsided")
    agent, result = train(script, **env, device=DEVICE, run_dir="run", bc_steps=1, critic_warmup=16, causal_entropy=0.1)
    assert next(agent.parameters()).device.type == DEVICE
    moved, _ = main(script, "--evaluate", "run", "--device", "cpu")
    assert weights(moved, True).equal(weights(agent, True))
    for rounds, device in ((3, "cpu"), (4, DEVICE)):
        _, resumed = main(script, "--resume", "run", "--device", device, *total(script, rounds))
    assert resumed["steps"] == 2 * result["steps"]
    main(script, "--evaluate", "run", "--device", DEVICE, "--eval-sample", "--save-demos", "d.npz")
    assert load_policy("run", device=DEVICE).device.type == DEVICE
    train(script, **env, device=DEVICE, init_from="run", demos="d.npz", critic_warmup=16, fisher="kl", eval_every=16)


@pytest.mark.skipif(not SIMULATED, reason="is about the simulated device")
def test_the_simulated_device_refuses_what_mps_refuses():
    lstm = torch.nn.LSTM(2, 2).to(DEVICE)
    loss = lstm(torch.ones(3, 1, 2, device=DEVICE))[0].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="foreach=True was passed"):
        torch.nn.utils.clip_grad_norm_(lstm.parameters(), 1, foreach=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(loss, list(lstm.parameters()), create_graph=True)


@on_device
@each(SCRIPTS)
def test_leaving_out_any_move_to_the_device_fails(script, monkeypatch):
    source, env = Path(script.__file__).read_text("utf-8"), toy("Spaces", actions="box")
    moves = list(re.finditer(r"\.to\(device\)", source))
    demos = record(**env)
    assert moves
    for move in moves:
        broken = vars(script).copy()
        exec(source[: move.start()] + source[move.end() :], broken)
        monkeypatch.setattr(script, "train", broken["train"])
        with pytest.raises(RuntimeError, match="both sim and cpu|same device|cuda"):
            train(script, **env, device=DEVICE, demos=demos)


@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=on_device)])
def test_humanoid_from_sac_to_demonstrations_to_imitation(device):
    train(sac, env_id="Humanoid-v4", device=device, save_demos="d.npz")
    agent, result = train(gail_sac, env_id="Humanoid-v4", device=device, demos="d.npz")
    assert result["expert_return"] > 0 and min(result["eval_returns"]) > 0 and weights(agent).isfinite().all()


def test_a_checkpoint_whose_tensors_are_marked_cuda_loads_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
    agent, _ = train(ppo, run_dir="run")
    assert b"cuda:7" in Path("run/checkpoint.pt").read_bytes()
    assert common.load_checkpoint("run")["state"]["agent"]["actor.0.weight"].equal(agent.actor[0].weight)
