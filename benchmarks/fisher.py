"""Time TRPO's conjugate-gradient solve with each Fisher-vector product. Use an idle machine.

python -m benchmarks.fisher
"""

import time

import numpy as np
import torch
import tyro

from algos import trpo
from benchmarks.staleness import script_digest
from benchmarks.sweep import provenance, save
from plainrl import common


def milliseconds(env_id: str) -> list[float]:
    """The median for (kl, matrix) at the default sizes, building the graph included. The two take turns."""
    args = trpo.Args(env_id, device="cpu")
    device, envs = common.setup(args), common.Envs(args, args.num_envs)
    agent = trpo.Agent(envs.obs_shape, envs.actions, args)
    pi = agent.policy(trpo.collect_rollout(agent, envs, args.num_steps, device).obs.flatten(0, 1))
    params: list[torch.Tensor] = [p for name, p in agent.named_parameters() if not name.startswith("critic")]
    g, times = torch.randn(sum(p.numel() for p in params)), []
    for fisher in [trpo.fisher_by_kl, trpo.fisher_by_matrix] * 30:
        start, product = time.perf_counter(), fisher(pi, params)
        trpo.conjugate_gradient(lambda v: product(v) + args.cg_damping * v, g, args.cg_steps)  # noqa: B023
        times.append(1000 * (time.perf_counter() - start))
    return np.median(np.reshape(times, (-1, 2)), axis=0).round(1).tolist()


def main() -> None:
    record = provenance() | {"script": script_digest("trpo")}
    record["milliseconds"] = {env_id: milliseconds(env_id) for env_id in ("Hopper-v4", "CartPole-v1")}
    save("fisher", record)


if __name__ == "__main__":
    tyro.cli(main)
