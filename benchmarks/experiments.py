"""Every measured run, by name. A command is a script and its flags; all else is the script's defaults."""

from typing import Literal, NamedTuple

from benchmarks.stopwatch import SEALS


class Experiment(NamedTuple):
    command: str  # @NAME stands for the demonstrations of that expert, and %NAME for that experiment's run
    measure: Literal["return", "success", "normalised", "length"] = "return"
    episodes: int = 100
    seeds: tuple[int, ...] = (1, 2, 3)
    diff: str = ""  # applied to a copy of the script (see patching.py)
    expert_return: float | None = None  # as its authors state it, for demonstrations that have no rewards
    travels: bool = False  # also measure how far it goes, on Humanoid-v4


TASK = "--env-id benchmarks.tasks:"
HOPPER, CARTPOLE, PENDULUM = "--env-id Hopper-v4", "--env-id CartPole-v1", "--env-id Pendulum-v1"
CILO = "--env-id Hopper-v4 --demos @cilo_Hopper-v3"
TEN = tuple(range(1, 11))
THINNED = "--num-demos 4 --demo-subsample 20"
AS_IN_THE_PAPER = "--bc-coef 0 --reward positive --gradient-penalty 0 --disc-steps 1 --total-timesteps 300000"
PILLAR = f"{TASK}Pillar-v0 --demos @steer"
DETOUR = f"{TASK}Detour-v0 --demos @detour"
PUSH_T = f"{TASK}PushT-v0 --demos @pusht"
FETCH = f"{TASK}Fetch-v0 --demos @fetch"
REACH = f"{TASK}Reach-v0 --demos @reach"
DOUBLE = "--env-id InvertedDoublePendulum-v4 --demos @double"
LANDER = "--env-id LunarLander-v3 --demos @land"
ACROBOT = "--env-id Acrobot-v1 --demos @pump"
BLINK = f"{TASK}Blink-v0 --demos @park"
DOCK = f"{TASK}Dock-v0 --demos @moor --num-demos 4"
DOG = f"{TASK}dog-run-v0"
PPO_FOR_THE_DOG = "--gamma 0.97 --gae-lambda 0.9 --hidden-size 256 --init-log-std -1 --learning-rate 3e-4"
PPO_FOR_THE_DOG += " --critic-learning-rate 1e-3"
ALONE_STEPS = {"Hopper": 300_000, "Walker2d": 800_000, "HalfCheetah": 500_000, "Ant": 700_000}  # with no cloning term
PONG = f"""{TASK}Atari-v0 --env-kwargs '{{"screen_size": 42, "repeat_action_probability": 0.25}}'"""
PPO_FOR_PONG = "--update-epochs 3 --hidden-size 256 --critic-learning-rate 1e-3"
CAMERAS = {
    form: f"""{TASK}Camera-v0 --env-kwargs '{{"form": "{form}"}}' --total-timesteps 100000"""
    for form in ("bytes", "float", "dict", "stacked")
}
MUJOCO = ("Hopper", "Walker2d", "HalfCheetah", "Ant", "Swimmer")
BESIDE_SB3 = {  # both sides take their most likely actions
    "lunarlander": "--env-id LunarLander-v3 --eval-greedy",
    "bipedalwalker": "--env-id BipedalWalker-v3",
    "acrobot": "--env-id Acrobot-v1 --eval-greedy",
    "pendulum": "--env-id Pendulum-v1",
    "reacher": "--env-id Reacher-v4",
    "inverteddoublependulum": "--env-id InvertedDoublePendulum-v4",
    "pusher": "--env-id Pusher-v5",
    "inventory": f"{TASK}Inventory-v0",
}

TIANSHOU = "sampled actions; v3 envs, best point of a 10-seed mean"
ZOO = "most likely actions; v3 envs, one run, settings tuned for each task"
PUBLISHED: dict[str, list[tuple[str, str, tuple]]] = {  # at 1M steps: the source, its measure, and its scores on MUJOCO
    "ppo": [
        ("CleanRL", "sampled actions; v4 envs, training episodes, 3 seeds", (2383, 2288, 1443, None, None)),
        ("Tianshou", TIANSHOU, (2609, 3589, 5784, 3258, 67)),
        ("RL Zoo", ZOO, (2410, 3479, 5819, 1327, 282)),
    ],
    "trpo": [
        ("sb3-contrib", "actions not stated; v3 envs, 3 seeds", (3372, 4502, 1803, 3554, 359)),
        ("Tianshou", TIANSHOU, (2046, 3827, 4471, 2867, 41)),
    ],
    "a2c": [
        ("Tianshou", TIANSHOU, (1253, 1092, 1830, 3485, 37)),
        ("RL Zoo", ZOO, (733, 582, 3041, -44, 201)),
    ],
}

EXPERTS = {  # trained on seed 100; the scripted ones are in scripted.py
    "recall": Experiment(f"ppo_lstm {TASK}Recall-v0"),
    "half": Experiment(f"ppo_lstm {TASK}CartPoleNoVelocity-v1 --total-timesteps 15000", episodes=50),
    "reacher": Experiment("ppo --env-id Reacher-v4", episodes=25),
    "double": Experiment("ppo --env-id InvertedDoublePendulum-v4", episodes=10),
    "pusher": Experiment("ppo --env-id Pusher-v5", episodes=25),
    "swimmer": Experiment("ppo --env-id Swimmer-v4", episodes=10),
}

CONSTANT_REWARD = """@@ imitation_rewards
-    if args.reward == "positive":
+    f = torch.ones_like(f)
+    if args.reward == "positive":
"""


def with_control(name: str, command: str, measure: Literal["return", "normalised"] = "return") -> dict:
    control = Experiment(f"{command} --no-memory", measure)
    return {name: Experiment(command, measure), f"{name}-control": control}


def with_cloning(name: str, experiment: Experiment) -> dict[str, Experiment]:
    command = experiment.command.replace("gail", "bc", 1)
    return {name: experiment, f"{name}-cloning": experiment._replace(command=command)}


def imitating(flags: str) -> Experiment:
    stated = 3761 if CILO in flags else None
    return Experiment(f"gail {flags}", "normalised", episodes=50, expert_return=stated)


def going_on(script: str, start: str, measure: Literal["return", "success"], steps: int) -> Experiment:
    command = f"{script} --init-from %{start} --total-timesteps {steps} --eval-every {steps // 10}"
    return Experiment(command, measure, episodes=100 if measure == "success" else 20)


def clone_then_gail(task: str, clone: Experiment, steps: int = 100_000) -> dict[str, Experiment]:
    flags = clone.command.partition(" ")[2]
    command = f"gail {flags} --init-from %clone-{task} --total-timesteps {steps}"
    return {f"clone-{task}": clone, f"practice-{task}": clone._replace(command=command)}


def on_humanoid(script: str, flags: str = "") -> Experiment:
    command = f"{script} --env-id Humanoid-v4 {flags}".strip()
    return Experiment(command, "normalised", episodes=50, seeds=(1, 2), travels=True)


def with_prior(name: str, env: str, seeds: tuple[int, ...]) -> dict[str, Experiment]:
    planner = Experiment(f"tdmpc2 {env}", episodes=100 if env == PENDULUM else 10, seeds=seeds)
    prior = planner._replace(command=f"{planner.command} --evaluate %{name} --no-plan")
    return {name: planner, f"{name}-prior": prior}


def beside_sac(task: str, env: str) -> dict[str, Experiment]:
    """The planner, its prior, and SAC with as many steps."""
    sac = Experiment(f"sac {env} --total-timesteps 50000", episodes=10, seeds=(1, 2))
    return with_prior(f"tdmpc2-{task}", env, sac.seeds) | {f"sac-{task}": sac}


EXPERIMENTS = {
    **{
        f"{script}-{env.lower()}": Experiment(f"{script} --env-id {env}-v4", episodes=50, seeds=seeds)
        for script, seeds in {"ppo": TEN[:5], "trpo": TEN[:3], "a2c": TEN[:3]}.items()
        for env in MUJOCO
    },
    **{
        f"short-{env.lower()}": Experiment(
            f"ppo --env-id {env}-v4 --total-timesteps 500000", episodes=50, seeds=TEN[:5]
        )
        for env in MUJOCO[:4]
    },
    **{f"beside-{name}": Experiment(f"ppo {flags}") for name, flags in BESIDE_SB3.items()},
    **{f"beside-{name}-sb3": Experiment(f"benchmarks.sb3_ppo {flags}") for name, flags in BESIDE_SB3.items()},
    "atari-pong": Experiment(f"ppo {PONG} {PPO_FOR_PONG} --total-timesteps 2000000", episodes=50, seeds=(1,)),
    **{f"camera-{form}": Experiment(f"ppo {flags}", "success") for form, flags in CAMERAS.items()},
    **{
        f"camera-{form}-sb3": Experiment(f"benchmarks.sb3_ppo {flags}", "success", seeds=(1,))
        for form, flags in CAMERAS.items()
        if form != "float"  # it divides bytes by 255 itself, so the floats would give it the same pictures
    },
    "camera-limited": Experiment(f"ppo {CAMERAS['stacked']} --target-kl 0.03", "success"),
    "camera-lstm": Experiment(f"ppo_lstm {CAMERAS['dict']}", "success"),
    "camera-clone": Experiment(f"bc {TASK}Camera-v0 --demos @approach", "success"),
    **clone_then_gail("hopper", Experiment(f"bc {HOPPER}", "normalised", episodes=50)),
    "clone-hopper-flow": Experiment(f"bc_flow {HOPPER}", "normalised", episodes=50),
    "clone-detour": Experiment(f"bc {DETOUR}", "success"),
    "clone-detour-flow": Experiment(f"bc_flow {DETOUR}", "success"),
    "clone-pusht": Experiment(f"bc {PUSH_T}"),
    "clone-pusht-lstm": Experiment(f"bc_lstm {PUSH_T}"),
    "clone-pusht-flow": Experiment(f"bc_flow {PUSH_T}"),
    "clone-tmaze": Experiment(f"bc_lstm {TASK}TMaze-v0 --demos @turn", "success"),
    "clone-pilot": Experiment(f"bc_lstm {TASK}BlindLander-v0 --demos @pilot", episodes=20),
    "clone-blink": Experiment(f"bc_lstm {BLINK}", "success"),
    **clone_then_gail("reach", Experiment(f"bc {REACH} --num-demos 5", "success")),
    **clone_then_gail("double", Experiment(f"bc {DOUBLE}", "normalised", episodes=50)),
    **clone_then_gail("acrobot", Experiment(f"bc {ACROBOT}")),
    **clone_then_gail("pillar", Experiment(f"bc {PILLAR}", "success")),
    **clone_then_gail("lander", Experiment(f"bc {LANDER}", "normalised")),
    **clone_then_gail("fetch", Experiment(f"bc {FETCH}", "success"), steps=50_000),
    **clone_then_gail("dock", Experiment(f"bc {DOCK}", "success")),
    "clone-reacher": Experiment("bc --env-id Reacher-v4 --demos @reacher --num-demos 2", episodes=20),
    "clone-maze": Experiment(f"bc {TASK}PointMaze-v0 --demos @roll --num-demos 5", "success"),
    "clone-half": Experiment(f"bc_lstm {TASK}CartPoleNoVelocity-v1 --demos @half", episodes=20),
    "clone-steady": Experiment(f"bc_lstm {TASK}CartPoleNoVelocity-v1 --demos @steady", episodes=20),
    "gail-hopper": imitating(HOPPER)._replace(seeds=TEN),
    "gail-hopper-cloning": Experiment(f"bc {HOPPER}", "normalised", episodes=50),
    "gail-hopper-constant": imitating(f"{HOPPER} --bc-coef 0 --reward logit")._replace(
        diff=CONSTANT_REWARD, seeds=(1,)
    ),
    "gail-paper": imitating(f"{HOPPER} {THINNED} {AS_IN_THE_PAPER}"),
    **with_cloning("gail-hopper-thinned", imitating(f"{HOPPER} {THINNED}")),
    **with_cloning("gail-walker2d-thinned", imitating(f"--env-id Walker2d-v4 {THINNED}")),
    **with_cloning("gail-halfcheetah-thinned", imitating(f"--env-id HalfCheetah-v4 {THINNED}")),
    **with_cloning("gail-ant-thinned", imitating(f"--env-id Ant-v4 {THINNED}")),
    **with_cloning("gail-cilo", imitating(CILO)),
    **with_cloning("gail-seals", imitating(f"{HOPPER} --env-kwargs '{SEALS}' --demos @seals")._replace(episodes=20)),
    **with_cloning("gail-detour", Experiment(f"gail {DETOUR}", "success")),
    **with_cloning("gail-pillar", Experiment(f"gail {PILLAR}", "success")),
    **with_cloning("gail-lander", Experiment(f"gail {LANDER}", "normalised")),
    **with_cloning("gail-swing", Experiment("gail --env-id MountainCar-v0 --demos @swing", "length")),
    **with_cloning("gail-acrobot", Experiment(f"gail {ACROBOT}")),
    **with_cloning("gail-reach", Experiment(f"gail {REACH}", "success")),
    **with_cloning("gail-double", imitating(DOUBLE)),
    **with_cloning("gail-fetch", Experiment(f"gail {FETCH}", "success")),
    "gail-fetch-gentle": Experiment(f"gail {FETCH} --target-kl 0.03 --disc-steps 4", "success"),
    **{
        f"unaided-{env.lower()}": imitating(
            f"--env-id {env}-v4 {THINNED} --bc-coef 0 --total-timesteps {steps}"
        )._replace(seeds=(1, 2), episodes=20)
        for env, steps in ALONE_STEPS.items()
    },
    # No setting was chosen on these four.
    **with_cloning("gail-unseen-pusher", imitating("--env-id Pusher-v5 --demos @pusher")),
    **with_cloning("gail-unseen-swimmer", imitating("--env-id Swimmer-v4 --demos @swimmer")),
    **with_cloning("gail-unseen-car", imitating("--env-id MountainCarContinuous-v0 --demos @rock")),
    **with_cloning("gail-unseen-cliff", Experiment("gail --env-id CliffWalking-v1 --demos @skirt", episodes=20)),
    "handover-hopper": going_on("ppo", "gail-hopper", "return", 150_000),
    "handover-reach": going_on("ppo", "clone-reach", "success", 150_000),
    "handover-blink": going_on("ppo_lstm", "clone-blink", "success", 60_000),
    "handover-half": going_on("ppo_lstm", "clone-half", "return", 80_000),
    "handover-steady": going_on("ppo_lstm", "clone-steady", "return", 80_000),
    "handover-pilot": going_on("ppo_lstm", "clone-pilot", "return", 80_000),
    "handover-reacher": going_on("ppo", "clone-reacher", "return", 150_000),
    "handover-maze": going_on("ppo", "clone-maze", "success", 150_000),
    "alone-reacher": Experiment("ppo --env-id Reacher-v4 --total-timesteps 150000", episodes=20),
    "alone-maze": Experiment(f"ppo {TASK}PointMaze-v0 --total-timesteps 150000", "success"),
    **with_control("ppo_lstm-repeat", f"ppo_lstm {TASK}RepeatPreviousEasy-v0"),
    **with_control("ppo_lstm-position", f"ppo_lstm {TASK}PositionOnlyCartPoleEasy-v0"),
    **with_control("ppo_lstm-pendulum", f"ppo_lstm {TASK}PendulumNoVelocity-v1"),
    **with_control("ppo_lstm-minigrid", f"ppo_lstm {TASK}MemoryS9-v0"),
    "ppo_lstm-maze": Experiment(f"ppo_lstm {TASK}MazeS2-v0", "success", episodes=500),
    **with_control("trpo_lstm-cartpole", f"trpo_lstm {TASK}CartPoleNoVelocity-v1"),
    **with_control("gail_lstm-recall", f"gail_lstm {TASK}Recall-v0 --demos @recall"),
    "gail_lstm-pillar": Experiment(f"gail_lstm {PILLAR} --total-timesteps 300000", "success"),
    "gail_lstm-blink": Experiment(f"gail_lstm {BLINK} --total-timesteps 300000", "success"),
    **with_control("bc_lstm-recall", f"bc_lstm {TASK}Recall-v0 --demos @recall"),
    "sac-pendulum": Experiment(f"sac {PENDULUM}"),
    **{f"sac-{env.lower()}": Experiment(f"sac --env-id {env}-v4", episodes=50) for env in MUJOCO[:3]},
    **{
        f"sac-{env.lower()}-sb3": Experiment(f"benchmarks.sb3_sac --env-id {env}-v4", episodes=50, seeds=(1,))
        for env in ("Hopper", "HalfCheetah")
    },
    "dog-sac": Experiment(f"sac {DOG}", episodes=10, seeds=(1,)),
    "dog-sac-long": Experiment(f"sac {DOG} --total-timesteps 1000000", episodes=10, seeds=(1,)),
    "dog-ppo": Experiment(f"ppo {DOG} {PPO_FOR_THE_DOG} --total-timesteps 4000000", episodes=10, seeds=(1,)),
    "dog-tdmpc2": Experiment(f"tdmpc2 {DOG} --total-timesteps 1000000", episodes=5, seeds=(1,)),
    "gail_sac-hopper": Experiment(f"gail_sac {HOPPER} --num-demos 4", "normalised", episodes=50),
    "gail_sac-walker2d": Experiment("gail_sac --env-id Walker2d-v4 --num-demos 4", "normalised", episodes=50),
    "gail_sac-humanoid": on_humanoid("gail_sac"),
    "gail_sac-humanoid-cloning": on_humanoid("bc"),
    "gail_sac-humanoid-constant": on_humanoid("gail_sac", "--reward logit")._replace(diff=CONSTANT_REWARD, seeds=(1,)),
    **with_prior("tdmpc2-pendulum", PENDULUM, (1, 2, 3)),
    **beside_sac("swingup", f"{TASK}cartpole-swingup-v0"),
    **beside_sac("walk", f"{TASK}walker-walk-v0"),
    **beside_sac("run", f"{TASK}cheetah-run-v0"),
}
