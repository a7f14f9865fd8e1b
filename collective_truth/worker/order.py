"""What a supervisor tells a cold process, and where that process leaves its traces."""

from dataclasses import dataclass, field
from pathlib import Path

EXIT_CLEAN, EXIT_WRONG, EXIT_ERROR = 0, 1, 70


@dataclass
class Order:
    folder: str
    """A scratch folder for this process alone."""
    backend: str
    device: str | None
    imports: list[str]
    env: dict[str, str]
    """Variables that are read at first use, and so may be set now."""
    probe: bool = False
    """Only report the devices and the software."""
    rank: int = 0
    members: list[int] = field(default_factory=list)
    """The ranks that share this communicator."""
    run_size: int = 0
    local_rank: int = 0
    sharers: int = 1
    store: str = ""
    """`file:PATH` or `tcp:HOST:PORT`, new for every launch."""
    key: str = ""
    trial: int = 0
    continuing: bool = False
    cases: list[str] = field(default_factory=list)
    inject: list[str] = field(default_factory=list)
    lazy: bool = False
    reverse_devices: bool = False
    timeout: float = 0
    """For each step of the start."""
    case_timeout: float = 0
    short_timeout: float = 0
    hurried: list[int] = field(default_factory=list)
    """Positions of the cases that are expected to hang, and get `short_timeout`."""

    @property
    def events(self) -> Path:
        return Path(self.folder, "events.jsonl")

    @property
    def stacks(self) -> Path:
        return Path(self.folder, "stacks.txt")

    def log(self, stream: str) -> Path:
        return Path(self.folder, f"{stream}.log")
