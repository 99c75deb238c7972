"""Behaviour cloning by flow matching (Lipman et al. 2023, arXiv:2210.02747), over chunks of actions.

A person does one thing in several ways, and the mean of two good ways may be a bad one. So this policy generates
its actions: it starts from noise, and follows a learned velocity that carries the noise to something that the expert
did. It generates the next H actions at once (Chi et al. 2023, arXiv:2303.04137), and so keeps to the way it chose.

    x_1  = the expert's next H actions from s       x_0 ~ N(0, I), and t is one of 0, 1 / K, ... (K - 1) / K
    x_t  = (1 - t) x_0 + t x_1                      a straight path, whose velocity is x_1 - x_0
    loss = ‖v(x_t, t, s) - (x_1 - x_0)‖²            so v learns the mean velocity of the paths through x_t
    x   ← x + v(x, t, s) / K                        to act: K Euler steps, from noise at t = 0 to a chunk at t = 1

Departures from the papers:
- The path ends at x_1 itself (Lipman's σ_min is 0), and v is trained only at the K times that acting uses.
- The network guesses x_1, and v = (guess - x_t) / (1 - t). So the last step lands on a guess, with no noise left.
- Chi's policy is a diffusion model with a U-Net, which sees two observations. Ours is an MLP, which sees one.
- Observations and actions are standardised. A chunk that would pass an episode's end repeats its last action.
- Unless --eval-sample is given, the noise comes from a fixed table, so that an exported policy acts as this one does.

    python -m benchmarks.scripted detour detour.npz
    python algos/bc_flow.py --env-id benchmarks.tasks:Detour-v0 --demos detour.npz
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor, nn
from torch.optim import Optimizer

if not __package__:  # run as a file; in a checkout, plainrl is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from plainrl import common

LEAST_UPDATES = 10_000  # by default, however small the file
UPDATES_PER_ROOT = 200  # and this many times the square root of its steps, for a larger one
FLOW_STEPS = 10  # K
NOISE_ROWS = 251  # chunks of fixed noise, which an episode uses in turn


@dataclass
class Args(common.DemoArgs):
    env_id: str = "Hopper-v4"  # a Gymnasium id, or module:ID to import the module first
    updates: common.Whole | None = None  # gradient steps; by default, more for a larger file
    batch_size: common.Count = 256  # B, chunks in each
    learning_rate: common.Positive = 6e-3  # Adam's first learning rate
    horizon: common.Count = 8  # H, actions in a chunk
    action_steps: common.Count = 6  # of those, how many are played before the policy looks again
    hidden_size: common.Count = 256  # units in each hidden layer


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_cnn(shape: tuple[int, int, int], width: int) -> nn.Sequential:
    """An image [B, C, H, W] to features [B, width]. H and W shrink to an eighth, sooner in a large image."""
    strides = (4, 2, 1) if min(shape[1:]) >= 32 else (2, 2, 2)
    layers = nn.Sequential()
    for inputs, outputs, stride in zip((shape[0], 16, 32), (16, 32, 32), strides):
        reach = max(stride - 1, 1)  # pixels on each side
        layers.extend([nn.Conv2d(inputs, outputs, 2 * reach + 1, stride, padding=reach), nn.ReLU()])
    size = layers(torch.zeros(1, *shape)).numel()
    # The last layer's inputs are all positive, so Adam moves its weights together. Without the LayerNorm, its output
    # grows until the tanh after it is flat, and the CNN learns no more.
    return layers.extend([nn.Flatten(), linear(size, width), nn.LayerNorm(width, elementwise_affine=False)])


class ImageEncoder(nn.Module):
    """The sum of a CNN's features for each image, and a linear layer's for the rest of the observation."""

    def __init__(self, obs_shape: common.Shape, width: int) -> None:
        super().__init__()
        *self.shapes, size = obs_shape
        self.cnns = nn.ModuleList(make_cnn(shape, width) for shape in self.shapes)
        self.linear = linear(size, width) if size else None
        self.sizes = [*map(math.prod, self.shapes), size]

    def forward(self, obs: Tensor) -> Tensor:
        *images, rest = obs.split(self.sizes, 1)
        features: Any = self.linear(rest) if self.linear else 0
        for cnn, image, shape in zip(self.cnns, images, self.shapes):
            features = features + cnn(image.unflatten(1, shape).contiguous(memory_format=torch.channels_last))  # faster
        return features


def make_encoder(obs_shape: common.Shape, width: int) -> nn.Sequential:
    """Standardised observations [B, D] to features [B, width]."""
    return nn.Sequential(ImageEncoder(obs_shape, width) if len(obs_shape) > 1 else linear(obs_shape[0], width))


class Agent(nn.Module):
    """The velocity v(x, t, s). A chunk x [B, H A] holds H standardised actions, one after another."""

    def __init__(self, obs_shape: common.Shape, actions: Box | MultiDiscrete, args: Args) -> None:
        super().__init__()
        common.require(isinstance(actions, Box), "A flow needs continuous actions, in a Box. Use bc.py for others.")
        common.require(args.action_steps <= args.horizon, "--action-steps must be at most --horizon.")
        self.layout = {"policy": "flow", "--hidden-size": args.hidden_size, "--horizon": args.horizon}
        self.args = args
        self.obs_stats = common.RunningMeanStd(obs_shape)
        self.action_stats = common.RunningMeanStd(actions.shape)
        width = args.hidden_size
        size = args.horizon * actions.shape[0]
        self.encoder = make_encoder(obs_shape, width)
        self.chunk_encoder = linear(size + 1, width)
        self.actor = nn.Sequential()
        for layer in (linear(width, width), linear(width, width), linear(width, size, gain=0.1)):
            self.actor.extend([nn.LayerNorm(width), nn.SiLU(), layer])
        self.noise = nn.Buffer(torch.randn(NOISE_ROWS, size))

    def encode(self, obs: Tensor) -> Tensor:  # [B, width]
        return self.encoder(self.obs_stats(obs))

    def velocity(self, x: Tensor, t: Tensor, features: Tensor) -> Tensor:  # [B, H A]; t is [B, 1]
        guess = self.actor(features + self.chunk_encoder(torch.cat([x, t], 1)))  # of x_1
        return (guess - x) / (1 - t)

    def generate(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Follow the velocity from this noise to a chunk."""
        features = self.encode(obs)
        x = noise
        for k in range(FLOW_STEPS):
            t = torch.full_like(x[:, :1], k / FLOW_STEPS)
            x = x + self.velocity(x, t, features) / FLOW_STEPS
        return x

    @torch.no_grad()
    def act(self, obs: Tensor, state: Tensor | None = None, sample: bool = False) -> tuple[Tensor, Tensor]:
        """Actions [B, A], and the state [B, 1 + H A]: the steps so far, and the rest of the chunk. None starts anew."""
        if state is None:
            state = torch.zeros(len(obs), 1 + self.noise.shape[1], device=obs.device)
        steps, chunk = state[:, :1], state[:, 1:]
        due = steps % self.args.action_steps == 0  # [B, 1], where a new chunk begins
        if torch.compiler.is_exporting() or due.any():  # an exported file cannot branch, so it always generates
            noise = torch.randn_like(chunk) if sample else self.noise[steps[:, 0].long() % NOISE_ROWS]
            chunk = torch.where(due, self.generate(obs, noise), chunk)
        size = len(self.action_stats.mean)  # A
        actions = self.action_stats.mean + self.action_stats.std() * chunk[:, :size]
        return actions, torch.cat([steps + 1, chunk[:, size:], chunk[:, :size]], 1)


def chunk_rows(demos: common.Demos, rows: np.ndarray, horizon: int) -> np.ndarray:
    """[B, H]: each of these rows and those that follow it, but never beyond the last of its episode."""
    last = demos.ends[np.searchsorted(demos.ends, rows, side="right")] - 1  # [B]
    return np.minimum(rows[:, None] + np.arange(horizon), last[:, None])


def flow_loss(agent: Agent, obs: Tensor, actions: Tensor) -> Tensor:
    """For observations [B, ...] and the actions [B, H, A] that followed them."""
    x_1 = ((actions - agent.action_stats.mean) / agent.action_stats.std()).flatten(1)
    x_0 = torch.randn_like(x_1)
    t = torch.randint(FLOW_STEPS, (len(x_1), 1), device=x_1.device) / FLOW_STEPS
    x_t = (1 - t) * x_0 + t * x_1
    return (agent.velocity(x_t, t, agent.encode(obs)) - (x_1 - x_0)).square().mean()


def update(agent: Agent, optimizer: Optimizer, demos: common.Demos, args: Args, device: torch.device) -> Tensor:
    rows = torch.randint(len(demos.actions), (args.batch_size,)).numpy()
    obs, _ = demos.batch(rows, device)
    actions = torch.as_tensor(demos.actions[chunk_rows(demos, rows, args.horizon)], device=device)
    loss = flow_loss(agent, obs, actions)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def total_updates(steps: int, args: Args) -> int:
    """For a file of this many steps."""
    enough = max(LEAST_UPDATES, round(UPDATES_PER_ROOT * math.isqrt(steps), -2))
    return enough if args.updates is None else args.updates


def fit_statistics(stats: common.RunningMeanStd, demos: common.Demos, device: torch.device) -> None:
    """Standardise observations by the expert's mean and variance."""
    for obs, _ in demos.pieces(device):
        stats.update(obs)
    stats.clip_at(100)  # a few episodes may show a sliver of an input's range; a clip at 10 would hide the rest


def train(args: Args) -> tuple[Agent, dict[str, Any]]:
    device = common.setup(args)
    with common.Envs(args, 1) as envs:
        agent = Agent(envs.obs_shape, envs.actions, args).to(device)
        optimizer = torch.optim.Adam(agent.parameters(), fused=True)
        checkpoint = common.Checkpoint("bc_flow", args, envs, agent=agent, optimizer=optimizer)
        if args.evaluate:  # needs no demonstrations
            checkpoint.load()
            return agent, common.report(checkpoint)

        common.require(args.demo_subsample == 1, "A chunk is of consecutive steps, so --demo-subsample must be 1.")
        checkpoint.demos = demos = common.load_demos(args, envs.edge)
        if args.resume:
            checkpoint.load()
        elif args.init_from:
            checkpoint.load_policy()
        else:
            fit_statistics(agent.obs_stats, demos, device)
            for _, actions in demos.pieces(device):
                agent.action_stats.update(actions)

        total = total_updates(len(demos.actions), args)
        updates_per_iteration = math.gcd(total, checkpoint.step, 100)  # so that the iterations end on the total
        with common.Run(checkpoint, total, updates_per_iteration) as run:
            for step in run.rounds():
                lr = args.learning_rate * (1 - step / total)
                optimizer.param_groups[0]["lr"] = lr
                losses = [update(agent, optimizer, demos, args, device) for _ in range(updates_per_iteration)]
                run.end_round({"losses/training": torch.stack(losses).mean().item(), "charts/learning_rate": lr})
            return agent, run.finish()


# Settings for one env, by its name without the version, would go here.
PRESETS: dict[str, dict[str, Any]] = {}


def main() -> None:
    with common.report_errors():
        train(common.parse(Args, PRESETS))


if __name__ == "__main__":
    main()
