"""A plan with every choice made. A run folder stores exactly this."""

from dataclasses import dataclass, field

DEFAULT_TIMEOUT = 60.0
DEFAULT_START_TIMEOUT = 120.0
"""A healthy communicator of 8 GPUs can take a minute to start."""
DEFAULT_ROUTE = "torch"
HUNG_EARLIER = "given up after hangs"
"""Why a case was skipped."""


def short_timeout(timeout: float) -> float:
    """For a call that is expected to hang. The run cannot be clean by then, so a mistake costs only coverage."""
    return min(timeout, max(1.0, timeout / 6))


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

    @property
    def injections(self) -> list[str]:
        return list(dict.fromkeys(spec for arm in self.arms for spec in arm.inject))

    def order(self, trial: int) -> list[int]:
        """The cases' indexes, in the order in which this trial runs them."""
        calls = [case.partition("/")[0] for case in self.cases]
        distinct = list(dict.fromkeys(calls))
        first = calls.index(distinct[(self.first_call + trial) % len(distinct)]) if self.rotate else 0
        return [*range(first, len(calls)), *range(first)]

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)
