"""What the harness needs to know about a collective library, and what its log can say."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from collective_truth.backends.log_text import split_last_error
from collective_truth.plan.model import C_ROUTE, Arm


@dataclass(frozen=True, order=True)
class Tuning:
    """How one message size was really sent."""

    collective: str
    """As the library names it, such as AllReduce; empty where the log does not say."""
    size: int
    """In bytes; 0 where the log does not say."""
    algorithm: str
    """Or a path that has none, such as SYMMETRIC or DDA."""
    protocol: str
    """Empty where the log does not say."""
    channels: int
    """Channels used; 0 where the log does not say."""


@dataclass(frozen=True)
class Observed:
    """None or empty wherever the log does not say."""

    library: str | None = None
    version: str | None = None
    build: str | None = None
    """The git hash. One RCCL version number spans releases that behave differently."""
    channels: int | None = None
    """Channels built, which may be more than were used."""
    transports: tuple[str, ...] = ()
    """Sorted: P2P, SHM or NET/<name>."""
    tuning: tuple[Tuning, ...] = ()
    runners: tuple[str, ...] = ()
    """FlagCX's runners: homo, host, hybrid or uni."""
    inner: str | None = None
    """The vendor library under FlagCX, with its version."""
    registered: bool = False
    """Some call sent straight from or to a registered buffer."""
    dda_set_up: bool = False
    """RCCL prepared its DDA path. Many calls that take it leave no line."""
    ignored: tuple[str, ...] = ()
    """Variables that the library said it ignored or could not parse."""
    warnings: tuple[str, ...] = ()


# torch's own refusals, the same under every backend.
_TORCH_REFUSALS = (
    r"does not support.* ?on complex tensors",
    r"Backend \S+ does not support",
    r"view_as_real doesn't work on unresolved conjugated tensors",
)


@dataclass(frozen=True)
class Backend:
    name: str
    title: str
    torch_backend: str
    """The string given to `init_process_group`."""
    device: str | None
    """A torch device type; None where only the imported plugin knows it."""
    imports: tuple[str, ...] = ()
    torch_build: str | None = None
    """The attribute of `torch.version` that must be set: "cuda" or "hip"."""
    prefixes: tuple[str, ...] = ()
    """Variables that this stack reads start with one of these. Empty when not known."""
    observable: str = "(?!)"
    """Matches the variables whose effect shows in `Observed`."""
    debug_variables: Mapping[str, str] = field(default_factory=dict)
    debug_file_variables: Mapping[str, str] = field(default_factory=dict)
    """Log stream name -> the variable that names its file."""
    read_log: Callable[[str], Observed] = lambda text: Observed()
    ask_group: Callable[[Any, Any], Observed] = lambda group, device: Observed()
    """For a library with no log: its name and channels, read from the live group."""
    must_prove_itself: bool = False
    """The library can be bypassed silently, so a trial counts only if its log names it."""
    can_start_eagerly: bool = True
    """False where the communicator starts in the first call, whatever `init_process_group` is given."""
    always: Mapping[str, str] = field(default_factory=dict)
    loopback: Mapping[str, str] = field(default_factory=dict)
    host_id_variables: tuple[str, ...] = ()
    """Given a distinct value on each rank, these let ranks share a device."""
    one_device: Mapping[str, str] = field(default_factory=dict)
    """These let the ranks of one process share a device."""
    memory_switches: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """A kind of memory -> the settings without which the library accepts such memory and then ignores it."""
    conf_files: tuple[str, ...] = ()
    libraries: str = "(?!)"
    """Matches the file names of the shared objects under test."""
    refusals: tuple[str, ...] = ()
    """Patterns for an exception, or for the log lines of the same call, that mean "not supported"."""
    refusal_codes: Mapping[str, str] = field(default_factory=dict)
    """Those of `refusals` that are the library's warnings -> the result code that the exception must then name."""
    safe_switches: tuple[Mapping[str, str], ...] = ()
    """Settings that cost only speed, which `doctor` may suggest."""
    caveat: str | None = None

    def as_they_start(self, arms: tuple[Arm, ...]) -> tuple[Arm, ...]:
        lazy = not self.can_start_eagerly
        return tuple(replace(arm, init="lazy") if lazy and arm.route != C_ROUTE else arm for arm in arms)

    def is_refusal(self, message: str) -> bool:
        return any(re.search(pattern, message) for pattern in self.refusals + _TORCH_REFUSALS)

    def refusal_in(self, message: str, logged: str) -> str | None:
        """The line that says "not supported", from an exception's text or from what was logged during that call."""
        own, last_error = split_last_error(message)
        # The last error may be an earlier call's. With no log, only its result code ties it to this one.
        for line in f"{own}\n{logged.strip() or last_error}".splitlines():
            codes = (code for refusal, code in self.refusal_codes.items() if re.search(refusal, line))
            if self.is_refusal(line) and all(re.search(code, own) for code in codes):
                # Without its sizes and indexes, one reason stands for many cases.
                return re.sub(r"[^ -~]| at index .*", " ", line.rpartition(" WARN ")[2][:200]).strip()
        return None
