"""Behaviour cloning (Pomerleau 1989): supervised learning of the expert's actions.

Draw steps from the demonstrations, and make the expert's action in each more likely. The env is used only to score
the result. For continuous actions this is a regression, so where the expert does several things in one state, the
policy does their mean. bc_flow.py does one of them.

    loss = -log π(a|s)                              (s, a) is one of the expert's steps

Departures from plain maximum likelihood. Observations are standardised by the expert's statistics. The σ of
continuous actions is not learned, but set by the spread of the expert's actions, so that a script which
goes on from this one has noise to explore with. The learning rate falls to zero, so that the policy settles.
The weights decay, so that it extends smoothly to states that the demonstrations lack.

    python algos/bc.py --env-id Hopper-v4
    python algos/ppo.py --init-from RUN
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor, nn
from torch.optim import Optimizer

if not __package__:  # run as a file; in a checkout, plainrl is one folder up
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
from plainrl import common

WEIGHT_DECAY = 0.1  # removes the random first weights, which would steer the policy where no demonstration goes
LEAST_UPDATES = 5_000  # by default, however small the file
UPDATES_PER_ROOT = 50  # and this many times the square root of its steps, for a larger one


@dataclass
class Args(common.DemoArgs):
    updates: common.Whole | None = None  # gradient steps; by default, more for a larger file
    batch_size: common.Count = 256  # B, the expert's steps in each
    learning_rate: common.Positive = 1e-2  # Adam's first learning rate
    hidden_size: common.Count = 64  # units in each hidden layer
    init_log_std: float | None = None  # log σ of continuous actions, if not the expert's or the --init-from run's


class Gaussian(NamedTuple):
    """π(·|s) for continuous actions: A independent normal distributions."""

    mean: Tensor  # [B, A]
    log_std: Tensor  # [A]

    def sample(self) -> Tensor:  # [B, A]
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def mode(self) -> Tensor:  # [B, A]
        return self.mean

    def log_prob(self, actions: Tensor) -> Tensor:  # [B]
        z = (actions - self.mean) / self.log_std.exp()
        return (-z.square() / 2 - (self.log_std + math.log(2 * math.pi) / 2)).sum(-1)


class Categorical(NamedTuple):
    """π(·|s) for discrete actions: A independent choices, each among K options."""

    log_p: Tensor  # [B, A, K]

    def sample(self) -> Tensor:  # [B, A]
        gumbel = -(-torch.rand_like(self.log_p).log()).log()  # with this noise, the argmax is a sample
        return (self.log_p + gumbel).argmax(-1)

    def mode(self) -> Tensor:  # [B, A]
        return self.log_p.argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:  # [B]
        return self.log_p.gather(-1, actions[..., None]).sum((-2, -1))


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
    return layers.extend([nn.Flatten(), nn.Linear(size, width), nn.LayerNorm(width, elementwise_affine=False)])


class ImageEncoder(nn.Module):
    """The sum of a CNN's features for each image, and a linear layer's for the rest of the observation."""

    def __init__(self, obs_shape: common.Shape, width: int) -> None:
        super().__init__()
        *self.shapes, size = obs_shape
        self.cnns = nn.ModuleList(make_cnn(shape, width) for shape in self.shapes)
        self.linear = nn.Linear(size, width) if size else None
        self.sizes = [*map(math.prod, self.shapes), size]

    def forward(self, obs: Tensor) -> Tensor:
        *images, rest = obs.split(self.sizes, 1)
        features: Any = self.linear(rest) if self.linear else 0
        for cnn, image, shape in zip(self.cnns, images, self.shapes):
            features = features + cnn(image.unflatten(1, shape).contiguous(memory_format=torch.channels_last))  # faster
        return features


def make_encoder(obs_shape: common.Shape, width: int) -> nn.Sequential:
    """Standardised observations [B, D] to features [B, width]."""
    has_images = len(obs_shape) > 1
    return nn.Sequential(ImageEncoder(obs_shape, width) if has_images else nn.Linear(obs_shape[0], width))


def make_network(obs_shape: common.Shape, width: int, outputs: int) -> nn.Sequential:
    head = [nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)]
    return make_encoder(obs_shape, width).extend(head)


class Agent(nn.Module):
    """The policy π(a|s). It is that of ppo.py, which can go on from this script's run."""

    def __init__(self, obs_shape: common.Shape, actions: Box | MultiDiscrete, args: Args) -> None:
        super().__init__()
        self.layout = {"policy": "feed-forward", "--hidden-size": args.hidden_size}  # a loaded run must match
        self.obs_stats = common.RunningMeanStd(obs_shape)
        self.discrete = isinstance(actions, MultiDiscrete)
        if isinstance(actions, MultiDiscrete):  # Discrete too. Each choice is padded to K options, and masked
            exists = torch.arange(actions.nvec.max()) < torch.as_tensor(actions.nvec)[:, None]  # [A, K]
            self.logit_mask = nn.Buffer(torch.where(exists, 0.0, -1e9))
            outputs = exists.numel()
        else:
            outputs = actions.shape[0]
            log_std = -0.5 if args.init_log_std is None else float(args.init_log_std)
            self.log_std = nn.Parameter(torch.full((outputs,), log_std))
        self.actor = make_network(obs_shape, args.hidden_size, outputs)

    def policy(self, obs: Tensor) -> Gaussian | Categorical:
        out = self.actor(self.obs_stats(obs))
        if self.discrete:
            logits = out.view(-1, *self.logit_mask.shape) + self.logit_mask  # [B, A, K]
            return Categorical(logits.log_softmax(-1))
        return Gaussian(out, self.log_std)

    @torch.no_grad()
    def act(self, obs: Tensor, state: None = None, sample: bool = False) -> tuple[Tensor, None]:
        """Actions [B, A], and the policy's memory, of which this one has none."""
        pi = self.policy(obs)
        actions = pi.sample() if sample else pi.mode()
        return actions, state


def update(agent: Agent, optimizer: Optimizer, obs: Tensor, actions: Tensor) -> Tensor:
    loss = -agent.policy(obs).log_prob(actions).mean()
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


@torch.no_grad()
def fit_std(agent: Agent, demos: common.Demos, args: Args) -> None:
    """Give a clone noise to explore with: σ = √spread / 2, for the spread of the expert's actions within [-1, 1].

    A new policy's σ would ruin a precise controller. The square root leaves a poor clone enough noise to improve.
    σ is at most 0.1. With more, further training suits the policy to its noise, and its mean alone may then fail.
    """
    if not agent.discrete and args.init_log_std is None:
        spread = torch.as_tensor(demos.actions[demos.kept].std(0))  # [A]
        agent.log_std.copy_((spread.sqrt() / 2).clamp(0.01, 0.1).log())


def train(args: Args) -> tuple[Agent, dict[str, Any]]:
    device = common.setup(args)
    with common.Envs(args, 1) as envs:
        agent = Agent(envs.obs_shape, envs.actions, args).to(device)
        optimizer = torch.optim.AdamW(agent.actor.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        checkpoint = common.Checkpoint("bc", args, envs, agent=agent, optimizer=optimizer)
        if args.evaluate:  # needs no demonstrations
            checkpoint.load()
            return agent, common.report(checkpoint)

        checkpoint.demos = demos = common.load_demos(args, envs.edge, need_ends=False)
        if args.resume:
            checkpoint.load()
        elif args.init_from:
            checkpoint.load_policy()
        else:
            fit_std(agent, demos, args)
            fit_statistics(agent.obs_stats, demos, device)

        kept = np.flatnonzero(demos.kept)  # the steps that --demo-subsample leaves
        total = total_updates(len(kept), args)
        updates_per_iteration = math.gcd(total, checkpoint.step, 100)  # so that the iterations end on the total
        with common.Run(checkpoint, total, updates_per_iteration) as run:
            for step in run.rounds():
                lr = args.learning_rate * (1 - step / total)
                optimizer.param_groups[0]["lr"] = lr
                batches = kept[torch.randint(len(kept), (updates_per_iteration, args.batch_size)).numpy()]
                losses = [update(agent, optimizer, *demos.batch(rows, device)) for rows in batches]
                run.end_round({"losses/training": torch.stack(losses).mean().item(), "charts/learning_rate": lr})
            return agent, run.finish()


# Settings for one env, by its name without the version, would go here.
PRESETS: dict[str, dict[str, Any]] = {}


def main() -> None:
    with common.report_errors():
        train(common.parse(Args, PRESETS))


if __name__ == "__main__":
    main()
