"""A rank's process groups: a name for each on which its members agree, and the numbering of its calls."""

import platform
import secrets
import threading
import weakref
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import torch
import torch.distributed as dist

from collective_truth.watcher.link import Link
from collective_truth.watcher.wire import Kind, Membership, as_json

_MOST_SEQUENCES = 1 << 16
"""A job may give each message a tag of its own."""

Channel = tuple[int, int, int]
"""The places in a group of a sender and a receiver, and their tag."""


@dataclass(slots=True)
class CallSequence:
    """Calls that every rank concerned makes in the same order, so that their numbers pair them up."""

    id: int
    calls: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)
    """It is held from numbering a call until the library has it, or two threads could swap their calls."""


@dataclass
class Group:
    """A process group's calls through one library. A group has one for each type of device."""

    id: int
    name: str
    library: str
    membership: Membership
    sequences: dict[Channel | None, CallSequence] = field(default_factory=dict)
    tags_from_anyone: set[int] = field(default_factory=set)
    pending: list[Any] = field(default_factory=list)
    """The async calls of whose end the job cannot yet know, the oldest first."""
    stream: Any = None
    """A CUDA stream of ours, for digests behind a future."""

    @property
    def runs_in_order(self) -> bool:
        """Whether the library runs collectives in the order of their issue, and pairs messages without their tags."""
        return self.library in ("nccl", "rccl")


def library_name(backend: str) -> str:
    """Gives our name for one of torch's backends. From torch 2.15, NCCL's may call itself `nccl2` or `nccl-lazy`."""
    if backend.lower().startswith("nccl"):
        return "rccl" if torch.version.hip else "nccl"
    return backend.lower()


def title_of(process_group: Any) -> str:
    """Gives what the report calls a group, which is nothing for the default one."""
    if process_group is dist.group.WORLD:
        return ""
    return process_group.group_desc.replace("undefined", "") or process_group.group_name


class Groups:
    """The groups on which this rank has made calls."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._by_process_group: weakref.WeakKeyDictionary[Any, dict[torch.device, Group | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._by_id: dict[tuple[int, int], Group] = {}
        self._sequences = 0

    def __iter__(self) -> Any:
        return iter(list(self._by_id.values()))

    def of(self, process_group: Any, device: torch.device) -> Group | None:
        """Gives None where nothing is communicated, or where it cannot be seen."""
        known = self._by_process_group.get(process_group) or self._by_process_group.setdefault(process_group, {})
        if device not in known:
            known[device] = self._describe(process_group, device)
        return known[device]

    def _describe(self, process_group: Any, device: torch.device) -> Group | None:
        if process_group.size() < 2 or device.type not in {each.type for each in process_group._device_types}:
            return None
        library = library_name(process_group._get_backend(device).name())
        if library.startswith("fake"):
            return None
        self._link.send(Kind.FACTS, as_json(_facts(library, device)))
        if process_group not in dist.distributed_c10d._world.pg_group_ranks:
            self._link.send(Kind.BYPASSED, b"made calls on a group that torch.distributed does not list")
            return None
        name = process_group.group_name
        identity = [name, library, dist.get_process_group_ranks(process_group), _shared_token(process_group)]
        membership = Membership(title_of(process_group), process_group.size(), process_group.rank(), False)
        return self.join(identity, name, library, membership)

    def join(self, identity: object, name: str, library: str, membership: Membership) -> Group:
        """Tells the watcher of this rank's place in the group whose members all give the same `identity`."""
        group = Group(_id_of(identity), name, library, membership)
        known = self._by_id.setdefault((group.id, membership.place), group)
        if known is group:
            self._link.send(Kind.GROUP, as_json(membership), group.id)
        return known

    def sequence(self, group: Group, channel: Channel | None = None) -> CallSequence | None:
        """Gives the sequence of a group's collectives, or that of the messages on one of its channels."""
        if known := group.sequences.get(channel):
            return known
        if self._sequences >= _MOST_SEQUENCES:
            if self._sequences == _MOST_SEQUENCES:
                self._link.send(Kind.BYPASSED, f"used more than {_MOST_SEQUENCES:,} groups and tags".encode())
                self._sequences += 1
            return None
        self._sequences += 1
        place = group.membership.place
        sequence = CallSequence(_id_of([group.id, place, channel]))
        self._link.send(Kind.SEQUENCE, as_json([group.id, place, channel]), sequence.id)
        return group.sequences.setdefault(channel, sequence)


def _id_of(identity: object) -> int:
    return int.from_bytes(blake2b(as_json(identity), digest_size=8).digest(), "little")


def _root_store(process_group: Any) -> Any:
    _, store = dist.distributed_c10d._world.pg_map.get(process_group, (None, None))
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def has_private_store(process_group: Any) -> bool:
    """Whether its store is one that other processes cannot see, as with torchcomms."""
    return isinstance(_root_store(process_group), dist.HashStore | None)


def shares_the_default_store(process_group: Any) -> bool:
    """Whether it was made from the default group, so that all its members are ranks of this job."""
    return _root_store(process_group) is _root_store(dist.group.WORLD)


def _shared_token(process_group: Any) -> str:
    """Tells apart groups whose names and ranks are alike.

    Frameworks for reinforcement learning make groups on a store of their own, and number their ranks from 0.
    """
    if has_private_store(process_group):
        return ""
    store = dist.distributed_c10d._world.pg_map[process_group][1]
    try:
        return store.compare_set("collective-truth/group", "", secrets.token_hex(8)).decode()
    except RuntimeError:  # the store's host has ended, so this rank's calls will pair with no other's
        return secrets.token_hex(8)


def _facts(library: str, device: torch.device) -> dict[str, str]:
    facts = {"backend": library, "device.type": device.type, "python.version": platform.python_version()}
    facts |= {"torch.version": str(torch.__version__)}
    facts |= {f"torch.{name}": getattr(torch.version, name, None) or "none" for name in ("cuda", "hip")}
    if device.type == "cuda":
        facts |= {"index": str(device.index), f"device.{device.index}.name": torch.cuda.get_device_name(device)}
        if library in ("nccl", "rccl"):
            facts[f"{library}.version"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts
