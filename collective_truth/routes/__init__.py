"""The ways in which a call reaches the library, one file each. A route knows no truth.

A file here that defines one subclass of Route is that route, under the file's name with "-" for "_". This one does not
import torch.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import isabstract
from typing import TYPE_CHECKING, Any, ClassVar

from collective_truth.backends.base import Backend, Observed
from collective_truth.plan.cases import Case
from collective_truth.plan.collectives import Call, RankShape
from collective_truth.plan.model import DEFAULT_MEMORY, DEFAULT_ROUTE, NOT_IN_ROUTE

if TYPE_CHECKING:
    from collective_truth.memory.device import Device
    from collective_truth.memory.pool import Pool

Issue = tuple[Case, Sequence[Call]]
"""One call, with its arguments for each held rank that takes part."""


@dataclass(frozen=True)
class Opening:
    """What a route has, to start its communicator with."""

    backend: Backend
    store: Any
    """An empty torch.distributed.Store that all ranks share."""
    world: int
    ranks: Sequence[int]
    """Those that this process holds: one, unless the route `holds_node`."""
    devices: Sequence["Device"]
    """One for each of those."""
    lazy: bool = False
    overrides: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    logged: Callable[[], str] = str
    """What the library has logged since this was last called."""
    library: str | None = None
    memory: str = DEFAULT_MEMORY


class Route(ABC):
    """Making one starts the communicator. It must not allocate, copy or call: the first call is a checked one."""

    holds_node: ClassVar[bool] = False
    """One process holds all the ranks of its node, whatever the arm says."""
    on_one_device: ClassVar[Mapping[str, str]] = {}
    """Variables without which its ranks cannot share a device."""
    pool: "Pool | None" = None
    """Where calls need memory that the library has been told of."""
    fnuz: bool = False
    """Whether the checker has found that the library reads float8 in the FNUZ encoding."""

    def __init__(self, opening: Opening) -> None:
        self.opening = opening

    @classmethod
    def lacking(cls, backend: Backend, world: int) -> str | None:
        """Why this torch, on the backend's device, has no such route."""
        return None

    @classmethod
    def cannot_make(cls, case: Case) -> str | None:
        """What it lacks for that case on any machine, in words that follow "it has no"."""
        return None

    @property
    def without_faults(self) -> "Route":
        """The route itself, also when it is asked through the wrapper that plants faults."""
        return self

    @property
    def orders_streams(self) -> bool:
        """Whether the library itself keeps a communicator's calls in order, on whatever streams they are made."""
        return False

    def obstacle(self, case: Case) -> str | None:
        """Why this route cannot make that case, which is then skipped. Every rank must say the same."""
        lacks = self.cannot_make(case)
        return lacks and f"{NOT_IN_ROUTE} {lacks}"

    def communicator(self, members: Sequence[int] | None) -> Any:
        """What calls will carry: a new communicator of these ranks, or for None the one that it started with.

        Every process is asked once for each, member or not.
        """
        return None

    @abstractmethod
    def issue(self, case: Case, calls: Sequence[Call], blocking: bool) -> Any:
        """Make one call for each held rank that takes part, in the order of the current stream.

        Unless it is `blocking`, what this returns is given to `wait`.
        """

    def bind(self, case: Case, calls: Sequence[Call], blocking: bool) -> Callable[[], Any]:
        """As `issue`, for a call that may be made many times, on the streams that are current now."""
        return partial(self.issue, case, calls, blocking)

    def issue_together(self, group: Sequence[Issue]) -> None:
        """Blocking calls on one communicator, as one group. Only routes that plan/cases.py lists for it are asked."""
        raise NotImplementedError

    def require_healthy(self) -> None:
        """Once calls have finished. Raise if the library has since reported that one failed."""
        return

    def wait(self, work: Any) -> None:
        """Make the current stream wait for a call that was not blocking."""
        return

    def refusal(self, case: Case, error: Exception) -> str | None:
        """The reason, if this exception means "not supported". Any other is an error."""
        return self.opening.backend.refusal_in(str(error), self.opening.logged())

    def recover(self, case: Case, communicator: Any) -> None:
        """After every rank has refused. Raise unless the communicator is fit for more."""
        return

    def tally(self, tensors: Sequence[Any], communicator: Any) -> None:
        """Sum one int32 tensor for each held rank, in place, over the world. It carries the verdict."""
        self.issue(*self.tally_call(tensors, communicator), blocking=True)

    def tally_call(self, tensors: Sequence[Any], communicator: Any) -> Issue:
        world, count = self.opening.world, len(tensors[0])
        held = zip(self.opening.ranks, tensors, strict=True)
        calls = [Call(RankShape(me, world, 0, count), [own], [own], range(world), communicator) for me, own in held]
        return Case("all_reduce", "int32", count, "sum"), calls

    def observed(self) -> Observed:
        """The library's name, version and channels, where it can be asked."""
        return Observed()

    def files(self, loaded: Sequence[str]) -> Sequence[str]:
        """Of the libraries in this process, those that its calls reach."""
        return loaded

    def close(self) -> None:
        return


def route_names() -> list[str]:
    """The default comes first."""
    names = (module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))
    return sorted(names, key=lambda name: name != DEFAULT_ROUTE)


def route_for(name: str) -> type[Route]:
    module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    own = (each for each in vars(module).values() if isinstance(each, type) and each.__module__ == module.__name__)
    (route,) = (each for each in own if issubclass(each, Route) and not isabstract(each))
    return route
