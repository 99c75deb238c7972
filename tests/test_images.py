"""Each image in an observation reaches a CNN, and the rest joins its features."""

import shutil
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from algos import bc, bc_flow, gail, ppo, ppo_lstm
from plainrl import common
from tests.envs import OBSERVATIONS, Spaces
from tests.helpers import OFF_POLICY, ROOT, build, each, main, refused, toy, train, weights
from tools.formats import convert
from tools.policy import load_policy

ROBOT = toy("Spaces", obs="robot", actions="box")


def edge(space):
    env = Spaces()
    env.observation_space = space
    return common.Edge(env)


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (pixels(7, 7, 3), ((3, 7, 7), 0)),
        (Box(0, 1, (20, 24, 3)), ((3, 20, 24), 0)),
        (Box(-np.inf, np.inf, (3, 20, 24)), ((3, 20, 24), 0)),
        (Box(0, np.inf, (20, 24)), ((1, 20, 24), 0)),  # depths
        (Box(0, 65535, (20, 24, 1), np.uint16), ((1, 20, 24), 0)),
        (pixels(4, 20, 24, 3), ((12, 20, 24), 0)),
        (pixels(4, 3, 20, 24), ((12, 20, 24), 0)),
        (Dict(a=Discrete(3), b=pixels(16, 16, 3), c=Box(0, 1, (2,))), ((3, 16, 16), 5)),
        (Dict(grid=pixels(7, 7, 3), turn=Discrete(4)), (151,)),  # MiniGrid's codes
        (Box(0, 9, (20, 20, 2), np.int64), (800,)),
        (Box(0, 1, (3, 3, 20), np.uint8), (180,)),
        (Box(-np.inf, np.inf, (30, 20)), (600,)),
        (Box(0, 1, (30, 5)), (150,)),
    ],
    ids=str,
)
def test_what_is_taken_for_an_image(space, shape):
    assert edge(space).obs_shape == shape


def robots_row(obs):
    """Written out for this one space: the images of bytes, the other one, and then the rest, each as [C, H, W]."""
    frames = np.concatenate([frame.transpose(2, 0, 1) for frame in obs["stack"]])
    parts = [frames, obs["wrist"].transpose(2, 0, 1), obs["depth"], obs["angles"], np.eye(2)[obs["grip"]]]
    return np.concatenate([x.ravel() for x in parts], dtype=np.float32)


def test_a_row_holds_the_images_and_then_the_rest():
    robot = edge(OBSERVATIONS["robot"])
    obs = OBSERVATIONS["robot"].sample()
    assert robot.obs_shape == ((6, 16, 16), (3, 17, 33), (1, 16, 18), 5)
    np.testing.assert_array_equal(robot.observation(obs), robots_row(obs), strict=True)


def test_a_row_of_nothing_but_byte_images_stays_bytes():
    cameras = Dict(left=pixels(16, 16, 1), right=pixels(16, 16, 3))
    assert edge(cameras).observation(cameras.sample()).dtype == np.uint8


def test_a_nan_beside_an_image_stops_the_run(monkeypatch):
    monkeypatch.setattr(Spaces, "observe", lambda _: {"image": np.zeros((16, 16, 1), np.uint8), "state": [0, np.nan]})
    with pytest.raises(common.TrainingError, match="Non-finite observation"):
        train(ppo, **toy("Spaces", obs="camera"))


def test_each_pixel_has_its_own_mean_and_each_image_one_variance():
    data = torch.randn(50, 8 + 4 + 2) * torch.arange(1, 15) + torch.arange(14)
    stats = common.RunningMeanStd(((2, 2, 2), (1, 2, 2), 2))
    for piece in data.split(20):
        stats.update(piece)
    var = data.numpy().var(0)
    np.testing.assert_allclose(stats.mean, data.mean(0), rtol=1e-5)
    np.testing.assert_allclose(stats.var, [*[var[:8].mean()] * 8, *[var[8:12].mean()] * 4, *var[12:]], rtol=1e-5)


def test_each_image_goes_through_a_cnn_of_its_own_and_the_run_says_so(capsys):
    agent, envs, _ = build(ppo, **ROBOT)
    assert "observation/wrist, as (C, H, W) = (3, 17, 33)" in capsys.readouterr().out
    inputs = []
    for cnn in agent.actor[0].cnns:
        cnn[0].register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    obs = OBSERVATIONS["robot"].sample()
    agent.obs_stats.var.fill_(100**2)
    agent.policy(torch.tensor(envs.edge.observation(obs)[None]))
    np.testing.assert_allclose(100 * inputs[1][0], obs["wrist"].transpose(2, 0, 1), rtol=1e-5)
    np.testing.assert_allclose(100 * inputs[2][0, 0], obs["depth"], rtol=1e-5)


def test_the_policy_and_the_discriminator_respond_to_every_part():
    agent, envs, args = build(gail, **ROBOT)
    disc = gail.Discriminator(envs.obs_shape, envs.actions, args)
    size = sum(map(np.prod, envs.obs_shape))
    obs = torch.randn(3, size, requires_grad=True)
    for output in (agent.policy(obs).mean, agent.value(obs), disc(disc.encode(obs, torch.zeros(3, 2)))):
        (slope,) = torch.autograd.grad(output.sum(), obs)
        assert all(part.any() for part in slope.split([1536, 1683, 288, 5], 1))


def test_large_steps_on_a_still_picture_do_not_saturate_the_tanh():
    """Every step pushes the output the same way, as a critic's first ones do."""
    network = ppo.make_network(((4, 42, 42), 0), 64, 1)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    obs = torch.randn(8, 4 * 42 * 42)
    for _ in range(30):
        optimizer.zero_grad()
        (network(obs) - 50).square().mean().backward()
        optimizer.step()
    assert (network[:2](obs).abs() > 0.99).float().mean() < 0.1


@pytest.mark.parametrize("script", [ppo_lstm, bc_flow], ids=["ppo_lstm", "bc_flow"])
def test_other_kinds_of_policy_load_with_several_cameras(script):
    agent, _ = train(script, **ROBOT, run_dir="run")
    obs = OBSERVATIONS["robot"].sample()
    expected, _ = agent.act(torch.tensor(robots_row(obs)[None]))
    np.testing.assert_allclose(load_policy("run")(obs), expected[0].clamp(-1, 1), atol=1e-6)


@each(OFF_POLICY)
def test_an_off_policy_script_takes_images_only_flattened(script):
    settings = toy("Spaces", obs="camera", actions="box")
    with refused("takes no images"):
        train(script, **settings, demos="unread.npz")
    assert weights(train(script, **settings, cnn=False)[0]).isfinite().all()


def test_bytes_and_floats_are_not_taken_for_each_other():
    settings = {"env_id": "benchmarks.tasks:Camera-v0", "env_kwargs": '{"form": "bytes"}'}
    train(ppo, **settings, run_dir="run")
    with refused("does not fit.*images"):
        main(ppo, "--evaluate", "run", "--env-kwargs", '{"form": "float"}')


@pytest.mark.parametrize("layout", ["records", "parts", "flat", "converted"])
def test_demonstrations_in_any_layout_give_the_rows_that_the_env_gives(layout):
    args = bc.Args(**ROBOT, demos="d.npz")
    robot = common.make_env(args)
    seen = []

    def controller(obs):
        seen.append(obs)
        return np.zeros(2, np.float32)

    steps = [step for seed in range(3) for step in common.play_episode(controller, robot, seed, 100)]
    common.write_steps("d.npz", steps, args.env_id)
    with np.load("d.npz") as file:
        assert file["observations"]["wrist"].dtype == np.uint8
        np.testing.assert_array_equal(file["observations"]["wrist"][0], seen[0]["wrist"].ravel())
        rest = {key: file[key] for key in ("actions", "terminations", "truncations")}
    if layout == "flat":
        np.savez("d.npz", observations=[gym.spaces.flatten(robot.observation_space, obs) for obs in seen], **rest)
    if layout in ("parts", "converted"):
        np.savez("d.npz", **{f"observations/{key}": [obs[key] for obs in seen] for key in seen[0]}, **rest)
    if layout == "converted":
        convert("d.npz", **ROBOT, output="ours.npz")
        args.demos = "ours.npz"
    np.testing.assert_array_equal(common.load_demos(args, robot).obs[:], [robots_row(obs) for obs in seen])


def test_demonstrations_with_fractions_in_an_image_of_bytes_are_refused():
    np.savez("d.npz", observations=np.full((4, 258), 0.5), actions=np.zeros(4, int), terminations=[0, 0, 0, 1])
    with refused("observations/image are not all in"):
        train(bc, **toy("Spaces", obs="camera"), demos="d.npz")


def test_a_dicts_frames_never_become_floats_as_they_are_read():
    args = bc.Args("benchmarks.tasks:Camera-v0", demos="d.npz")
    frames = np.zeros((2000, 32, 32, 3), np.uint8)
    parts = {"observations/image": frames, "observations/state": np.zeros((2000, 2))}
    np.savez("d.npz", **parts, actions=np.zeros(2000, int), terminations=np.arange(2000) % 20 == 19)
    env = common.make_env(args)
    tracemalloc.start()
    common.load_demos(args, env)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * frames.nbytes


@pytest.mark.parametrize("name", ["ppo-wide", "ppo-camera"])
def test_a_run_from_an_older_kind_of_network_starts_with_its_actions(name):
    shutil.copytree(ROOT / "tests/fixtures/release_0_2" / name, "old")
    main(ppo, "--init-from", "old", "--total-timesteps", 0, "--run-dir", "new")
    obs = OBSERVATIONS[name.removeprefix("ppo-")].sample()
    np.testing.assert_array_equal(load_policy("new")(obs), load_policy("old")(obs))


def test_an_older_discriminator_of_images_gives_the_logits_that_it_gave():
    path = ROOT / "tests/fixtures/release_0_2/gail-image/checkpoint.pt"
    old = torch.load(path)["state"]["discriminator"]
    rows = torch.randn(5, 327)
    x = rows[:, :324].view(5, 3, 9, 12)
    for layer in (0, 2, 4):
        x = torch.conv2d(x, old[f"features.1.{layer}.weight"], old[f"features.1.{layer}.bias"], 2, 1).relu()
    x = torch.cat([x.flatten(1) @ old["features.1.7.weight"].T + old["features.1.7.bias"], rows[:, 324:]], 1)
    for layer in (0, 2, 4):
        x = (x.tanh() if layer else x) @ old[f"net.{layer}.weight"].T + old[f"net.{layer}.bias"]
    disc = main(gail, "--evaluate", path)[0].discriminator
    np.testing.assert_allclose(disc(rows).detach(), x[:, 0], atol=1e-5)
