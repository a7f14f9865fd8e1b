"""A plan with every choice made. A run folder stores exactly this."""

from dataclasses import dataclass, field
from functools import cached_property

DEFAULT_TIMEOUT = 60.0
DEFAULT_START_TIMEOUT = 120.0
"""A healthy communicator of 8 GPUs can take a minute to start."""
DEFAULT_ROUTE, C_ROUTE, SYMM_MEM_ROUTE = "torch", "c", "symm-mem"
DEFAULT_MEMORY, REGISTERED, SYMMETRIC = MEMORY_KINDS = ("default", "registered", "symmetric")
PER_RANK, PER_NODE = PROCESSES = ("rank", "node")
"""What one process holds."""
HUNG_EARLIER = "given up after hangs"
NOT_IN_ROUTE = "its route has no"
"""Why a case was skipped; and how that begins, for one that the route cannot make."""


def short_timeout(timeout: float) -> float:
    """For a call that is expected to hang. The run cannot be clean by then, so a mistake costs only coverage."""
    return min(timeout, max(1.0, timeout / 6))


@dataclass(frozen=True, slots=True)
class PlannedCall:
    """One call of a stress program, and how it is made. Any selection of a program's calls is a program too."""

    case: str
    buffer: int = 0
    """Which of the reused buffers it passes through; with 0, it has memory of its own."""
    lag: int = 0
    """With 0 it blocks. Otherwise it is async, and is waited on before the call that many places later."""
    stream: int = 0
    replay: int = 0
    """Neighbours with the same number, other than 0, are one replay of a graph."""
    fed: bool = False
    """Its input is the very output of the call before."""
    late: int | None = None
    """The rank that arrives late."""
    busy: bool = False
    """Compute and host copies start just before it."""
    early: bool = False
    """Its producer releases its dependents before it has written."""
    together: int = 0
    """Neighbours with the same number, other than 0, are given to the library as one group."""
    captured: bool = False
    """With its like neighbours it is captured once, on its own memory, and that graph is what every pass replays."""


@dataclass(frozen=True)
class Stress:
    """What a trial does after its cases: random programs, of the kinds of call that it has just checked."""

    seconds: float | None = None
    calls: int | None = None
    programs: int | None = None
    """It ends with the program in which it reaches any of these three."""
    first_program: int = 0
    keep_going: bool = False
    only_passed: bool = False
    """Draw nothing from the cases that were wrong, except at sizes that are clear of those in `known_wrong`."""
    known_wrong: tuple[str, ...] = ()
    """The cases that a baseline knows to give wrong data in this arm, at every size that it lists."""
    brief: bool = False
    """Short programs of moderate sizes, beside a run's cases."""
    trials: int | None = None
    """Only the trials before this number do it."""
    counts: tuple[int, ...] = ()
    """The only sizes to draw."""
    exact: bool = False
    """Draw only the very cases that were checked."""
    script: tuple[PlannedCall, ...] = ()
    """Every program is this one."""
    like: tuple[str, ...] = ()
    """The cases of a real job's calls, in its order. Programs go round and round them."""
    left_out: tuple[str, ...] = ()
    """Why each of its other calls cannot be made."""
    loops: int = 0
    """One program in this many is a loop: it is made pass after pass, on the same memory, with new payloads."""


@dataclass(frozen=True)
class Arm:
    name: str
    repeats: int
    env: dict[str, str] = field(default_factory=dict)
    init: str = "eager"
    debug_log: bool = True
    device_order: str = "normal"
    unsafe: bool = False
    """The library documents that these settings may corrupt data."""
    inject: tuple[str, ...] = ()
    first_trial: int = 0
    case_timeout: float | None = None
    """Replaces the plan's timeout once the communicator has started."""
    route: str = DEFAULT_ROUTE
    stress: Stress | None = None
    library: str | None = None
    """The file that the c route loads, where that is not torch's own."""
    backend: str | None = None
    """That file's, whose variables and log it has."""
    memory: str = DEFAULT_MEMORY
    process: str | None = None
    """None: one for each rank, unless the c route decides otherwise once it knows the machine."""

    def stress_in(self, trial: int) -> Stress | None:
        return self.stress if self.stress and (self.stress.trials is None or trial < self.stress.trials) else None

    @property
    def is_for_stress(self) -> bool:
        """Its cases only find out what its programs may draw."""
        return self.stress is not None and not self.stress.brief

    @property
    def trials(self) -> range:
        return range(self.first_trial, self.first_trial + self.repeats)

    @property
    def options(self) -> list[str]:
        """What it asks for besides variables."""
        asked = {
            "lazy init": self.init == "lazy",
            "no debug log": not self.debug_log,
            "reversed devices": self.device_order == "reversed",
            f"route {self.route}": self.route != DEFAULT_ROUTE,
            f"library {self.library}": self.library,
            f"{self.memory} memory": self.memory != DEFAULT_MEMORY,
            "one process": self.process == PER_NODE,
            "UNSAFE": self.unsafe,
        }
        return [words for words, chosen in asked.items() if chosen]

    @property
    def asked(self) -> str:
        return " ".join([*(f"{name}={value}" for name, value in self.env.items()), *(f"({o})" for o in self.options)])


@dataclass(frozen=True)
class Plan:
    name: str
    backend: str
    device: str
    nproc: int
    cold: str
    seed: int
    arms: tuple[Arm, ...]
    cases: tuple[str, ...]
    """Case ids. Records refer to cases by their index here."""
    suite: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    imports: tuple[str, ...] = ()
    duration: float | None = None
    """Seconds for which to keep cycling through the arms, whatever their repeats."""
    locate: bool = True
    """After a wrong result among three or more ranks, run smaller groups to find who is at fault."""
    required: tuple[str, ...] = ()
    """Collectives that the user named. An arm that could check none of one's cases is not clean."""
    rotate: bool = True
    """Which collective goes first changes from trial to trial."""
    first_call: int = 0
    """Where that rotation starts."""
    start_timeout: float | None = None
    """Replaces `timeout` until the communicator has started."""
    skipped_routes: dict[str, str] = field(default_factory=dict)
    """Those that were asked for and have no arm -> why."""

    def backend_of(self, arm: str) -> str:
        return self._own_backends.get(arm) or self.backend

    @cached_property
    def _own_backends(self) -> dict[str, str | None]:
        return {arm.name: arm.backend for arm in self.arms}

    @property
    def injections(self) -> list[str]:
        return list(dict.fromkeys(spec for arm in self.arms for spec in arm.inject))

    def order(self, trial: int) -> list[int]:
        """The cases' indexes, in the order in which this trial runs them."""
        calls = [case.partition("/")[0] for case in self.cases]
        distinct = list(dict.fromkeys(calls))
        first = calls.index(distinct[(self.first_call + trial) % len(distinct)]) if self.rotate else 0
        return [*range(first, len(calls)), *range(first)]

    def key(self, arm: str, trial: int) -> str:
        """That trial's payloads and programs derive from it."""
        return f"{self.seed}/{arm}/{trial}"

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)
