"""What each script does that its paper does not, and how to take each such thing out."""

from typing import NamedTuple


class Departure(NamedTuple):
    """One row of docs/departures.md. The flags or the diff remove it."""

    name: str
    what: str
    source: str
    flags: str = ""
    diff: str = ""
    affects: str = "all"  # the kind of task on which it can change a run
    exempt: str = ""  # why it is not measured, if it has neither flags nor a diff


BASELINES = "OpenAI Baselines"  # the authors' code, which does more than their paper says
OURS = "ours"

KL_GUARD = Departure(
    "kl-guard",
    "From a trained policy, the learning rate starts small and follows the KL",
    "after rl_games",
    affects="clone",
    diff="""@@ train
-        guard = KLGuard(pretrained)
+        guard = KLGuard(False)
@@ train
-                if pretrained:
-                    guard.update(approx_kl(agent, batch), step, args)
""",
)

PPO = (
    Departure(
        "time-limit",
        "A time limit is not the end of the task",
        "Gymnasium's truncation",
        exempt="the maths needs it",
    ),
    Departure(
        "observation-scaling",
        "Observations are standardised",
        BASELINES,
        affects="new",
        diff="""@@ train
-                    agent.obs_stats.update(rollout.obs)
+                    pass
""",
    ),
    Departure(
        "reward-scaling",
        "Rewards are divided by the size of their discounted sum",
        f"after {BASELINES}",
        diff="""@@ train
-                batch = make_batch(agent, scaler(rollout), args)
+                batch = make_batch(agent, rollout, args)
""",
    ),
    Departure(
        "advantage-scaling",
        "Advantages are standardised",
        BASELINES,
        diff="""@@ make_batch
-    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
""",
    ),
    Departure(
        "gradient-clip",
        "Long gradients are shortened",
        BASELINES,
        diff="""@@ update
-            for group in optimizer.param_groups:
-                nn.utils.clip_grad_norm_(group["params"], args.max_grad_norm)
""",
    ),
    Departure(
        "critic-learning-rate",
        "The critic has a larger learning rate",
        "Spinning Up",
        flags="--critic-learning-rate 1e-3",
    ),
    Departure(
        "annealing",
        "Both learning rates fall to zero in the run's second half",
        f"after {BASELINES}",
        diff="""@@ set_learning_rates
-    scale = min(left / ANNEAL_FRACTION, 1) if args.anneal_lr else 1
+    scale = 1
""",
    ),
    Departure(
        "layer-norm",
        "A CNN ends in a LayerNorm",
        OURS,
        affects="images",
        diff="""@@ make_cnn
-    return layers.extend([nn.Flatten(), nn.Linear(size, width), nn.LayerNorm(width, elementwise_affine=False)])
+    return layers.extend([nn.Flatten(), nn.Linear(size, width)])
""",
    ),
    Departure(
        "bound-penalty",
        "The loss has a penalty on means beyond the action bounds",
        "after rl_games",
        affects="continuous",
        diff="""@@ ppo_loss
-        policy_loss = policy_loss + BOUND_COEF * excess.square().sum(-1).mean()
""",
    ),
    Departure(
        "fixed-statistics",
        "From a trained policy, the observation statistics stay fixed",
        OURS,
        affects="clone",
        diff="""@@ train
-                if not pretrained:  # a trained policy keeps the statistics that it was trained with
-                    agent.obs_stats.update(rollout.obs)
+                agent.obs_stats.update(rollout.obs)
""",
    ),
    KL_GUARD,
    Departure(
        "falling-kl",
        "The KL that it aims at falls to zero over the run",
        OURS,
        affects="clone",
        diff="""@@ KLGuard.update
-        wanted = FINE_TUNE_KL * left
+        wanted = FINE_TUNE_KL
""",
    ),
    Departure(
        "wider-noise",
        "A trained policy's σ is raised to 1, unless it then earns less",
        OURS,
        affects="clone",
        diff="""@@ train
-            widen_noise(agent, envs, args)
""",
    ),
)

DAC = "Kostrikov et al. 2019"

GAIL = (  # besides those of ppo.py
    Departure("cloning-term", "The loss has a cloning term", "Jena et al. 2020", flags="--bc-coef 0", affects="term"),
    Departure("absorbing-state", "A termination leads to an absorbing state", DAC, flags="--reward logit"),
    Departure(
        "terminal-states",
        "The absorbing state keeps the terminal state",
        OURS,
        flags="--reward absorbing",
    ),
    Departure("gradient-penalty", "A penalty on its slope keeps D smooth", f"after {DAC}", "--gradient-penalty 0"),
    Departure("discriminator-steps", "D takes several steps per iteration", OURS, flags="--disc-steps 1"),
    Departure(
        "expert-statistics",
        "Observations are standardised by the expert's statistics, and not the policy's",
        OURS,
        diff="""@@ train
-        else:
-            fit_statistics(agent.obs_stats, demos, device)
@@ train
                     guard.update(approx_kl(agent, batch), step, args)
+                if not pretrained:
+                    agent.obs_stats.update(rollout.obs)
""",
    ),
)

CHANGES = Departure(
    "changes",
    "The trunk reads each reading's change since the step before",
    OURS,
    affects="velocity",
    diff="""@@ Trunk.remember
-        present = torch.cat([features, changes], -1)
+        present = torch.cat([features, 0 * changes], -1)
""",
)
SKIP = Departure(
    "skip-connection",
    "The heads read the present step beside the LSTM's output",
    OURS,
    affects="cue",
    diff="""@@ Trunk.remember
-        h = torch.cat([present, past], -1)  # the present also bypasses the LSTM, and need not be learned as a memory
+        h = torch.cat([0 * present, past], -1)
""",
)
GATE_BIASES = Departure(
    "gate-biases",
    "A new LSTM's gates keep a trace of the past",
    "after Tallec and Ollivier 2018",
    affects="cue",
    diff="""@@ Trunk.__init__
-                set_gate_biases(bias)
+                pass
""",
)

PPO_LSTM = (CHANGES, SKIP, GATE_BIASES, KL_GUARD)  # and the rest of ppo.py's

BC_LSTM = (  # besides those of bc.py
    CHANGES,
    GATE_BIASES,
    Departure(
        "past-dropout",
        "At a few random steps the policy must do without its past",
        "after Bansal et al. 2018",
        affects="few",
        diff="""@@ cloning_loss
-    h = drop_the_past(h, args.hidden_size)
""",
    ),
    Departure(
        "gradient-clip", "Long gradients are shortened", "Pascanu et al. 2013", "--max-grad-norm 1e9", affects="few"
    ),
)

XQC = "Palenicek et al. 2025"

SAC = (
    Departure(
        "reward-scaling",
        "Rewards are divided by their largest discounted sum",
        f"after {XQC}",
        exempt="the bins need it",
    ),
    Departure(
        "bins",
        "A critic gives a distribution over returns",
        "Bellemare et al. 2017",
        diff="""@@ Critic.forward
-        return logits.float().log_softmax(-1)
+        return logits.float()
@@ Critic.mean
-        return log_probs.exp() @ self.bins
+        return log_probs[..., 0]  # here the first output is Q itself
@@ critic_loss
-        y = project(batch.rewards[:, None] + batch.discounts[:, None] * soft_returns, lower.exp())
+        y = batch.rewards + batch.discounts * (lower[:, 0] - agent.log_alpha.exp() * log_probs)
@@ critic_loss
-    return -(y * predicted).sum((0, 2)).mean()
+    return (predicted[..., 0] - y).square().sum(0).mean() / 2
""",
    ),
    Departure(
        "batch-norm",
        "A critic has BatchNorm, and hidden units whose weights have length 1",
        XQC,
        diff="""@@ Critic.__init__
-        self.normalise_weights()
+        for network in self.networks:
+            network[0] = network[2] = network[5] = nn.Identity()
+            network[1] = nn.Linear(inputs, width)
+            network[4] = nn.Linear(width, width)
@@ update
-    agent.critic.normalise_weights()
""",
    ),
    Departure("n-step", "The target sums three rewards", "Hessel et al. 2018", flags="--n-step 1"),
    Departure(
        "observation-scaling",
        "Observations are standardised",
        BASELINES,
        diff="""@@ Agent.policy
-        mean, log_std = self.actor(self.obs_stats(obs)).chunk(2, -1)
+        mean, log_std = self.actor(obs).chunk(2, -1)
@@ critic_loss
-        obs = agent.obs_stats(torch.cat([batch.obs, batch.next_obs]))
+        obs = torch.cat([batch.obs, batch.next_obs])
@@ actor_loss
-    values = agent.critic.mean(agent.critic(agent.obs_stats(obs), actions))  # [2, B]
+    values = agent.critic.mean(agent.critic(obs, actions))  # [2, B]
""",
    ),
    Departure(
        "log-alpha",
        "The temperature's loss has log α",
        "rlkit",
        diff="""@@ actor_loss
-    return loss + agent.log_alpha * (entropy - target), entropy
+    return loss + agent.log_alpha.exp() * (entropy - target), entropy
""",
    ),
    Departure("critic-warmup", "The policy waits for the critic", OURS, flags="--critic-warmup 0"),
)

DEPARTURES: dict[str, tuple[Departure, ...]] = {
    "ppo": PPO,
    "gail": GAIL,
    "ppo_lstm": PPO_LSTM,
    "bc_lstm": BC_LSTM,
    "sac": SAC,
}
