"""The tasks on which each family of scripts is scored. A new family needs only an entry in FAMILIES."""

from typing import Literal, NamedTuple

from benchmarks.stopwatch import SEALS


class Task(NamedTuple):
    """A short run. Its score is 0 at `low`, about a random policy's, and 1 at `high`, about a good run's."""

    name: str
    kinds: str  # words, by which a comparison can choose the tasks that its variant can affect
    env_id: str
    flags: str  # @NAME stands for that expert's demonstrations
    low: float
    high: float
    measure: Literal["return", "success"] = "return"
    episodes: int = 50
    start: str = ""  # the script and flags of a run, with the same env and seed, to give as --init-from

    def words(self) -> set[str]:
        """Those that choose this task. A long one is run only on request."""
        words = {self.name, *self.kinds.split()}
        return words if "long" in words else words | {"all"}


class Family(NamedTuple):
    """Scripts that take the same tasks."""

    scripts: tuple[str, ...]
    tasks: tuple[Task, ...]
    unseen: tuple[Task, ...]  # nothing is chosen on these. They check a finished piece of work, once


OURS = "benchmarks.tasks:"


def steps(thousands: int) -> str:
    """The flag for a run of this length."""
    return f"--total-timesteps {1000 * thousands}"


ON_POLICY = Family(
    scripts=("ppo", "a2c", "trpo"),
    tasks=(
        Task("hopper", "new continuous locomotion", "Hopper-v4", steps(100), 18, 1500, episodes=10),
        Task("cheetah", "new continuous locomotion", "HalfCheetah-v4", steps(100), -280, 2000, episodes=5),
        Task("biped", "new continuous locomotion", "BipedalWalker-v3", steps(200), -100, 260, episodes=10),
        Task("reacher", "new continuous precise", "Reacher-v4", steps(100), -43, -4),
        Task("pendulum", "new continuous", "Pendulum-v1", steps(100), -1200, -150, episodes=30),
        # Here 0 is for ordering nothing. Random orders score -209,000, and beside that all else would look alike.
        Task("inventory", "new continuous generous-bounds", f"{OURS}Inventory-v0", steps(300), -4350, -700),
        Task("maze", "new continuous sparse", f"{OURS}PointMaze-v0", steps(80), 0.2, 1, "success"),
        Task("lander", "new discrete", "LunarLander-v3", steps(100), -192, 220, episodes=20),
        Task("acrobot", "new discrete sparse", "Acrobot-v1", steps(30), -500, -80, episodes=30),
        Task("spike", "new discrete outlier", f"{OURS}Spike-v0", steps(50), 22, 500, episodes=10),
        Task("camera", "new discrete images", f"{OURS}Camera-v0", steps(25), 0.2, 1, "success", episodes=100),
        Task("hopper-clone", "clone continuous good", "Hopper-v4", steps(60), 18, 3700, episodes=10, start="bc"),
        Task(
            "reach-clone",
            "clone continuous good precise",
            f"{OURS}Reach-v0",
            steps(60),
            low=-49,
            high=-3,
            start="bc --demos @reach --num-demos 5",
        ),
        Task(
            "pillar-clone",
            "clone continuous poor sparse",
            f"{OURS}Pillar-v0",
            steps(80),
            low=0,
            high=1,
            measure="success",
            episodes=100,
            start="bc --demos @steer",
        ),
        Task(
            "maze-clone",
            "clone continuous poor sparse",
            f"{OURS}PointMaze-v0",
            steps(100),
            low=0.2,
            high=1,
            measure="success",
            start="bc --demos @roll --num-demos 5",
        ),
        # For what acts only on a mature gait. Here 1 is the best published score of PPO, in twice the steps.
        Task("hopper-long", "long", "Hopper-v4", steps(500), 18, 2609, episodes=20),
        Task("walker-long", "long", "Walker2d-v4", steps(500), 3, 3589, episodes=20),
        # With 17 joints, an iteration moves the policy ten times as far as with 3.
        Task("humanoid", "long", "Humanoid-v4", steps(200), 120, 700, episodes=20),
    ),
    unseen=(
        Task("thrusters", "new continuous", "LunarLanderContinuous-v3", steps(150), -200, 220, episodes=20),
        Task("pusher", "new continuous precise", "Pusher-v5", steps(150), -149, -29),
        Task("double-pendulum", "new continuous", "InvertedDoublePendulum-v4", steps(100), 59, 9300, episodes=20),
        Task("lander-clone", "clone discrete good", "LunarLander-v3", steps(80), -192, 270, start="bc --demos @land"),
    ),
)

THINNED = "--num-demos 4 --demo-subsample 20"
ALONE = "--bc-coef 0"
FOUR_DOCKINGS = "--demos @moor --num-demos 4"


def reaching(name: str, kinds: str, env: str, flags: str, start: str = "") -> Task:
    """A task of ours that is scored by its success rate."""
    return Task(name, kinds, f"{OURS}{env}-v0", flags, 0, 1, "success", episodes=100, start=start)


IMITATION = Family(  # 1 is the demonstrations' score
    scripts=("gail",),
    tasks=(
        Task("hopper", "term locomotion", "Hopper-v4", steps(100), 18, 3683, episodes=10),
        Task("walker", "term locomotion", "Walker2d-v4", f"{steps(150)} {THINNED}", 3, 5737, episodes=10),
        Task(
            "seals",
            "term locomotion",
            "Hopper-v4",
            f"{steps(100)} --env-kwargs '{SEALS}' --demos @seals",
            low=18,
            high=3685,
            episodes=5,
        ),
        Task("acrobot", "term discrete ends", "Acrobot-v1", f"{steps(50)} --demos @pump", -500, -82),
        Task("lander", "term discrete ends", "LunarLander-v3", f"{steps(60)} --demos @land", -192, 265, episodes=20),
        reaching("pillar", "term ends", "Pillar", f"{steps(70)} --demos @steer"),
        reaching("detour", "term ends", "Detour", f"{steps(60)} --demos @detour"),
        reaching("reach", "term precise", "Reach", f"{steps(60)} --demos @reach --num-demos 4"),
        reaching("fetch", "term discrete ends images", "Fetch", f"{steps(50)} --demos @fetch"),
        Task("hopper-alone", "alone locomotion", "Hopper-v4", f"{steps(150)} {ALONE}", 18, 3683, episodes=10),
        Task(
            "thinned-alone", "alone locomotion", "Hopper-v4", f"{steps(150)} {THINNED} {ALONE}", 18, 3683, episodes=10
        ),
        Task("acrobot-alone", "alone discrete ends", "Acrobot-v1", f"{steps(80)} --demos @pump {ALONE}", -500, -82),
        reaching("dock-alone", "alone ends", "Dock", f"{steps(80)} --demos @moor {ALONE}"),
        Task("hopper-clone", "term clone", "Hopper-v4", steps(50), 18, 3683, episodes=10, start="bc"),
        reaching("dock-clone", "term clone ends", "Dock", f"{steps(60)} {FOUR_DOCKINGS}", f"bc {FOUR_DOCKINGS}"),
        reaching("fetch-long", "long", "Fetch", f"{steps(150)} --demos @fetch"),  # a CNN overfits only with time
    ),
    unseen=(
        Task("pusher", "term precise", "Pusher-v5", f"{steps(80)} --demos @pusher", -149, -29),
        Task("swimmer", "term locomotion", "Swimmer-v4", f"{steps(80)} --demos @swimmer", 1, 355, episodes=5),
        Task("car", "term ends", "MountainCarContinuous-v0", f"{steps(80)} --demos @rock", -33, 89),
        Task("cliff", "term discrete ends", "CliffWalking-v1", f"{steps(80)} --demos @skirt", -500, -13, episodes=10),
    ),
)

NO_VELOCITY = f"{OURS}CartPoleNoVelocity-v1"
BLIND_LANDER = f"{OURS}BlindLander-v0"

CLONING = Family(  # 1 is the demonstrations' score
    scripts=("bc_lstm", "bc"),
    tasks=(
        Task("blind-lander", "hidden velocity", BLIND_LANDER, "--demos @pilot", -230, 287, episodes=20),
        Task("steady", "hidden velocity", NO_VELOCITY, "--demos @steady", 22, 500, episodes=10),
        reaching("blink", "hidden cue", "Blink", "--demos @park"),
        reaching("tmaze", "hidden cue", "TMaze", "--demos @turn"),
        reaching("berth", "visible few", "Berth", "--demos @berth"),
        reaching("reach", "visible few", "Reach", "--demos @reach --num-demos 5"),
        reaching("pillar", "visible", "Pillar", "--demos @steer"),
        Task("hopper", "visible", "Hopper-v4", "", 18, 3683, episodes=10),
        Task("lander", "visible", "LunarLander-v3", "--demos @land", -192, 265, episodes=20),
        Task("acrobot", "visible", "Acrobot-v1", "--demos @pump", -500, -82),
        Task("mountain", "visible", "MountainCar-v0", "--demos @swing", -200, -119),
        Task("balance", "visible few", "CartPole-v1", "--demos @balance --num-demos 2", 22, 500, episodes=10),
    ),
    unseen=(
        Task("pusher", "visible", "Pusher-v5", "--demos @pusher", -149, -29),
        Task("swimmer", "visible", "Swimmer-v4", "--demos @swimmer", 1, 355, episodes=5),
        Task("car", "visible", "MountainCarContinuous-v0", "--demos @rock", -33, 89),
        Task("cliff", "visible", "CliffWalking-v1", "--demos @skirt", -500, -13, episodes=10),
    ),
)


def among(family: Family, *names: str) -> list[Task]:
    """Tasks that hide nothing, on which a recurrent script can be set beside its parent."""
    return [task._replace(kinds="visible") for task in family.tasks if task.name in names]


MEMORY = Family(
    scripts=("ppo_lstm", "trpo_lstm"),
    tasks=(
        Task("cartpole", "hidden velocity", NO_VELOCITY, steps(50), 22, 500, episodes=10),
        Task("swing", "hidden velocity", f"{OURS}PendulumNoVelocity-v1", steps(100), -1200, -150, episodes=30),
        Task("recall", "hidden cue", f"{OURS}Recall-v0", steps(50), 0.25, 1, episodes=100),
        Task("repeat", "hidden cue", f"{OURS}RepeatPreviousEasy-v0", steps(100), -0.5, 1, episodes=20),
        Task(
            "steady-clone",
            "hidden clone",
            NO_VELOCITY,
            steps(30),
            22,
            500,
            episodes=10,
            start="bc_lstm --demos @steady",
        ),
        Task(
            "lander-clone",
            "hidden clone",
            BLIND_LANDER,
            steps(50),
            -230,
            287,
            episodes=20,
            start="bc_lstm --demos @pilot",
        ),
        *among(ON_POLICY, "hopper", "reacher", "pendulum", "lander", "acrobot"),
        Task("minigrid", "long", f"{OURS}MemoryS9-v0", steps(600), 0.47, 0.97, episodes=100),
    ),
    unseen=(
        *ON_POLICY.unseen[:3],
        Task("position", "hidden velocity", f"{OURS}PositionOnlyCartPoleEasy-v0", steps(80), 0.11, 1, episodes=20),
    ),
)

RECURRENT_IMITATION = Family(
    scripts=("gail_lstm",),
    tasks=(
        Task("recall", "hidden term", f"{OURS}Recall-v0", f"{steps(30)} --demos @recall", 0.25, 1, episodes=100),
        Task(
            "recall-alone", "hidden", f"{OURS}Recall-v0", f"{steps(80)} --demos @recall {ALONE}", 0.25, 1, episodes=100
        ),
        Task("steady", "hidden term", NO_VELOCITY, f"{steps(30)} --demos @steady", 22, 500, episodes=10),
        Task("blind-lander", "hidden term", BLIND_LANDER, f"{steps(50)} --demos @pilot", -230, 287, episodes=20),
        reaching("blink", "hidden term", "Blink", f"{steps(60)} --demos @park"),
        *among(IMITATION, "hopper", "walker", "acrobot", "lander", "pillar", "reach"),
    ),
    unseen=IMITATION.unseen,
)


def control(name: str, task: str, thousands: int, high: float) -> Task:
    """A task of dm_control, on which a random policy earns next to nothing."""
    return Task(name, "control", f"{OURS}{task}-v0", steps(thousands), 0, high, episodes=5)


OFF_POLICY = Family(
    scripts=("sac", "tdmpc2"),
    tasks=(
        Task("pendulum", "small", "Pendulum-v1", steps(8), -1200, -150, episodes=20),
        Task("reacher", "small precise", "Reacher-v4", steps(12), -43, -4),
        Task("inventory", "small generous-bounds", f"{OURS}Inventory-v0", steps(15), -4350, -700),
        reaching("reach", "small precise", "Reach", steps(10)),
        reaching("maze", "sparse", "PointMaze", steps(20)),
        Task("hopper", "locomotion ends", "Hopper-v4", steps(50), 18, 2500, episodes=10),
        Task("cheetah", "locomotion", "HalfCheetah-v4", steps(40), -280, 5000, episodes=3),
        Task("walker", "locomotion ends", "Walker2d-v4", steps(50), 3, 2500, episodes=10),
        Task("biped", "locomotion ends", "BipedalWalker-v3", steps(50), -100, 260, episodes=10),
        control("swingup", "cartpole-swingup", 30, 850),
        control("walk", "walker-walk", 40, 950),
        control("run", "cheetah-run", 50, 400),
        # The one large body, with 38 actions. Here 1 is XQC's published score at this length.
        Task("dog", "long", f"{OURS}dog-run-v0", steps(100), 5, 118, episodes=5),
    ),
    unseen=(
        Task("thrusters", "ends", "LunarLanderContinuous-v3", steps(40), -200, 220, episodes=20),
        Task("pusher", "precise", "Pusher-v5", steps(30), -149, -29),
        Task("double-pendulum", "ends", "InvertedDoublePendulum-v4", steps(20), 59, 9300, episodes=20),
        control("touch", "reacher-easy", 40, 950),
    ),
)

FAMILIES = {
    "on-policy": ON_POLICY,
    "imitation": IMITATION,
    "cloning": CLONING,
    "memory": MEMORY,
    "recurrent imitation": RECURRENT_IMITATION,
    "off-policy": OFF_POLICY,
}
