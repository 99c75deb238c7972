"""Train, resume, evaluate and record on an accelerator: CUDA where there is one, and a simulated one."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from algos import bc_flow, gail, gail_sac, ppo, sac, tdmpc2
from plainrl import common, support
from tests.helpers import OFF_POLICY, ROOT, SCRIPTS, each, main, record, total, toy, train, weights
from tools.policy import load_policy

SIMULATED = "SIMULATED_DEVICE" in os.environ
if SIMULATED:
    import tests.simulated_device  # noqa: F401
HAS_A_GPU = """
import torch
torch.cuda.is_available = lambda: True
torch.ones = lambda *size, device=None, ones=torch.ones, **more: ones(*size, **more)  # the card seems to work
"""
DEVICE = "sim" if SIMULATED else "cuda"
on_device = pytest.mark.skipif(not SIMULATED and not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="this is that process")
def test_this_file_passes_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", __file__]
    env = os.environ | {"SIMULATED_DEVICE": "1", "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "3 skipped" in done.stdout, done.stdout + done.stderr


@on_device
@each(SCRIPTS)
@pytest.mark.parametrize(("obs", "actions"), [("float64", "unbounded"), ("channels_last", "multi")])
def test_every_path(script, obs, actions):
    env = toy("Spaces", obs="nested" if script is gail and obs == "channels_last" else obs, actions=actions)
    if script in [*OFF_POLICY, bc_flow]:
        env = toy("Spaces", obs="nested" if obs == "channels_last" else obs, actions="lopsided")
    agent, result = train(script, **env, device=DEVICE, run_dir="run", critic_warmup=16, causal_entropy=0.1)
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


@pytest.fixture
def card(monkeypatch):
    """A GPU as PyTorch reports one, and no more. `works` says whether it has the kernels."""
    card = SimpleNamespace(works=True)
    ones = torch.ones

    def ones_on_the_card(*size, device=None):
        if not card.works:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones_on_the_card)
    monkeypatch.setattr(torch, "manual_seed", lambda seed: None)
    return card


def test_auto_takes_a_working_card_for_a_large_network_only(card):
    camera = common.RunArgs(**toy("Spaces", obs="camera"))
    assert common.setup(common.RunArgs("Hopper-v4")).type == "cpu"
    assert common.setup(camera).type == common.setup(common.RunArgs(), is_large=True).type == "cuda"
    card.works = False
    assert common.setup(camera).type == "cpu"


@pytest.mark.parametrize(("paper", "device"), [(False, "cpu"), (True, "cuda")])
def test_auto_takes_the_card_for_the_papers_model(paper, device, card, monkeypatch):
    def stop(seed, chosen):
        raise SystemExit(chosen.type)

    monkeypatch.setattr(support.seeds, "seed_generators", stop)
    with pytest.raises(SystemExit, match=device):
        tdmpc2.train(tdmpc2.Args(paper=paper))


def test_a_resume_stays_on_its_device_and_an_evaluation_chooses_anew():
    train(ppo, device="cpu", run_dir="run")
    assert [common.parse(ppo.Args, {}, [flag, "run"]).device for flag in ("--resume", "--evaluate")] == ["cpu", "auto"]
    assert load_policy("run", device=torch.device("cpu"))([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpus_generator_is_saved_and_borrowed_through_its_own_backend(kind, monkeypatch):
    generator = [torch.tensor([1])]
    monkeypatch.setattr(getattr(torch, kind), "get_rng_state", lambda device: generator[-1])
    monkeypatch.setattr(getattr(torch, kind), "set_rng_state", lambda state, device: generator.append(state))
    device = torch.device(kind)
    saved = support.seeds.torch_states(device)
    generator.append(torch.tensor([2]))
    with support.seeds.borrow_rng(device):
        generator.append(torch.tensor([3]))
    assert generator[-1] == 2
    support.seeds.restore_torch_states(saved, device)
    assert generator[-1] == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_resume_on_cuda_goes_on_with_its_noise():
    train(ppo, device="cuda", run_dir="run")
    expected = torch.rand(3, device="cuda")
    main(ppo, "--resume", "run")
    assert torch.rand(3, device="cuda").equal(expected)


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="needs no device")
def test_other_tests_pass_on_a_machine_with_a_gpu():
    """This one would choose the card for its CNN, if it saw one."""
    Path("has_a_gpu.py").write_text(HAS_A_GPU)
    test = "tests/test_images.py::test_a_run_from_an_older_kind_of_network_starts_with_its_actions"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "has_a_gpu", test]
    env = os.environ | {"PYTHONPATH": os.getcwd(), "PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
