"""The collectives, one row each: who sends what to whom, and how to make the call.

A row is given `dist`, which offers torch.distributed's public functions, so this file needs no torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from collective_truth.plan.placements import Redistribution, shard_of

ALL = -1
REDISTRIBUTE = "redistribute"


class Piece(NamedTuple):
    """One message. A source of ALL is the reduction over every rank; a destination of ALL is everyone."""

    source: int
    destination: int
    elements: int


class RankShape(NamedTuple):
    """One rank's place in a case. Ranks here count within the group."""

    me: int
    world: int
    root: int
    elements: int
    redistribution: Redistribution | None = None

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.world) if rank != self.me]


Flow = Callable[[RankShape], list[Piece]]


class Call(NamedTuple):
    """One rank's arguments. Each tensor is one slot, or in a joined form all of them."""

    shape: RankShape
    inputs: list[Any]
    outputs: list[Any]
    ranks: Sequence[int]
    """Group rank -> global rank."""
    communicator: Any = None
    """Whatever the route gave for these ranks."""

    @property
    def root(self) -> int:
        return self.ranks[self.shape.root]


@dataclass(frozen=True)
class Collective:
    name: str
    form: str
    sends: Flow
    receives: Flow
    call: Callable[..., Any] = NotImplemented
    """(dist, Call, **options), where the options are `group`, and `op` and `async_op` if they apply."""
    routes: tuple[str, ...] = ()
    """For a form that torch's classic functions lack, and so has no `call`: the routes that have it."""
    sibling: str | None = None
    """The classic form, beside each of whose cases a suite gives those routes one of this."""
    joined: bool = False
    """All of a rank's inputs are one tensor, and so are its outputs."""
    reduces: bool = False
    rooted: bool = False
    overwrites: bool = False
    """The result replaces the input."""
    may_overlap: bool = False
    """The smaller tensor may be this rank's own slot of the larger one."""
    pairwise: bool = False
    """Needs a peer, and has no `async_op`."""
    batched: bool = False
    """torch makes it out of several calls to the library."""
    through: tuple[str, ...] = ()
    """The functions of torch.distributed that it calls, where that is not the one of its own name."""

    @property
    def functions(self) -> tuple[str, ...]:
        return () if self.routes else self.through or (self.name,)

    @property
    def id(self) -> str:
        return f"{self.name}.{self.form}" if self.form else self.name


def _mine(s: RankShape) -> list[Piece]:
    return [Piece(s.me, ALL, s.elements)]


def _everyones(s: RankShape) -> list[Piece]:
    return [Piece(rank, ALL, s.elements) for rank in range(s.world)]


def _to_each(s: RankShape) -> list[Piece]:
    return [Piece(s.me, rank, s.elements) for rank in range(s.world)]


def _from_each(s: RankShape) -> list[Piece]:
    return [Piece(rank, s.me, s.elements) for rank in range(s.world)]


def _total(s: RankShape) -> list[Piece]:
    return [Piece(ALL, ALL, s.elements)]


def _my_total(s: RankShape) -> list[Piece]:
    return [Piece(ALL, s.me, s.elements)]


def _from_root(s: RankShape) -> list[Piece]:
    return [Piece(s.root, s.me, s.elements)]


def _at_root(flow: Flow) -> Flow:
    return lambda s: flow(s) if s.me == s.root else []


def _roots_copy(s: RankShape) -> list[Piece]:
    return [] if s.me == s.root else [Piece(s.root, ALL, s.elements)]


def _uneven(flow: Flow) -> Flow:
    return lambda s: [p._replace(elements=p.elements + (p.source + 2 * p.destination) % 3) for p in flow(s)]


def surplus(destination: int) -> int:
    """Elements beyond the count in an uneven reduction. All the shares of one result must be of one length."""
    return destination % 3


def _uneven_by_destination(flow: Flow) -> Flow:
    return lambda s: [p._replace(elements=p.elements + surplus(p.destination)) for p in flow(s)]


def _between_ranks(flow: Flow) -> Flow:
    return lambda s: [p for p in flow(s) if p.source != p.destination]


def _with_root(flow: Flow) -> Flow:
    return lambda s: [p for p in _between_ranks(flow)(s) if s.root in (p.source, p.destination)]


def _placed(s: RankShape) -> list[Piece]:
    assert s.redistribution
    columns, placed, _ = s.redistribution
    return [Piece(s.me, ALL, shard_of(placed, s.elements, columns, s.me, s.world).elements)]


def _redistributed(s: RankShape) -> list[Piece]:
    assert s.redistribution
    columns, _, to = s.redistribution
    return [Piece(ALL, s.me, shard_of(to, s.elements, columns, s.me, s.world).elements)]


def _all_gather(dist: Any, c: Call, **options: Any) -> Any:
    return dist.all_gather(c.outputs, c.inputs[0], **options)


def _reduce_scatter(dist: Any, c: Call, **options: Any) -> Any:
    return dist.reduce_scatter(c.outputs[0], c.inputs, **options)


def _all_to_all_uneven(dist: Any, c: Call, **options: Any) -> Any:
    received, sent = ([p.elements for p in _uneven(flow)(c.shape)] for flow in (_from_each, _to_each))
    return dist.all_to_all_single(c.outputs[0], c.inputs[0], received, sent, **options)


def _send_recv(dist: Any, c: Call, **options: Any) -> None:
    if c.shape.me != c.shape.root:
        dist.recv(c.outputs[0], c.root, **options)
        dist.send(c.inputs[0], c.root, **options)
        return
    for peer, outgoing, incoming in zip(c.shape.others, c.inputs, c.outputs, strict=True):
        dist.send(outgoing, c.ranks[peer], **options)
        dist.recv(incoming, c.ranks[peer], **options)


def _batch(dist: Any, c: Call, **options: Any) -> None:
    operations = [
        dist.P2POp(direction, tensor, c.ranks[peer], **options)
        for direction, tensors in ((dist.isend, c.inputs), (dist.irecv, c.outputs))
        for peer, tensor in zip(c.shape.others, tensors, strict=True)
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


# fmt: off
_ROWS = (
    Collective("all_gather", "list", _mine, _everyones, _all_gather),
    Collective("all_gather", "single", _mine, _everyones, joined=True, may_overlap=True,
               through=("all_gather_into_tensor",),
               call=lambda dist, c, **options: dist.all_gather_into_tensor(c.outputs[0], c.inputs[0], **options)),
    Collective("all_gather", "uneven", _uneven(_mine), _uneven(_everyones), _all_gather, batched=True),
    Collective("all_reduce", "", _mine, _total, reduces=True, overwrites=True,
               call=lambda dist, c, **options: dist.all_reduce(c.inputs[0], **options)),
    Collective("reduce", "", _mine, _at_root(_total), reduces=True, overwrites=True, rooted=True,
               call=lambda dist, c, **options: dist.reduce(c.inputs[0], c.root, **options)),
    Collective("broadcast", "", _at_root(_mine), _roots_copy, rooted=True,
               call=lambda dist, c, **options: dist.broadcast((c.inputs or c.outputs)[0], c.root, **options)),
    Collective("reduce_scatter", "list", _to_each, _my_total, _reduce_scatter, reduces=True),
    Collective("reduce_scatter", "single", _to_each, _my_total, reduces=True, joined=True, may_overlap=True,
               through=("reduce_scatter_tensor",),
               call=lambda dist, c, **options: dist.reduce_scatter_tensor(c.outputs[0], c.inputs[0], **options)),
    Collective("reduce_scatter", "uneven", _uneven_by_destination(_to_each), _uneven_by_destination(_my_total),
               _reduce_scatter, reduces=True, batched=True),
    Collective("all_to_all", "list", _to_each, _from_each,
               call=lambda dist, c, **options: dist.all_to_all(c.outputs, c.inputs, **options)),
    Collective("all_to_all", "single", _to_each, _from_each, joined=True, through=("all_to_all_single",),
               call=lambda dist, c, **options: dist.all_to_all_single(c.outputs[0], c.inputs[0], **options)),
    Collective("all_to_all", "uneven", _uneven(_to_each), _uneven(_from_each), _all_to_all_uneven, joined=True,
               through=("all_to_all_single",)),
    Collective("gather", "", _mine, _at_root(_everyones), rooted=True,
               call=lambda dist, c, **options: dist.gather(c.inputs[0], c.outputs or None, c.root, **options)),
    Collective("scatter", "", _at_root(_to_each), _from_root, rooted=True,
               call=lambda dist, c, **options: dist.scatter(c.outputs[0], c.inputs or None, c.root, **options)),
    Collective("send_recv", "", _with_root(_to_each), _with_root(_from_each), _send_recv, rooted=True, pairwise=True,
               through=("send", "recv")),
    Collective("batch_isend_irecv", "", _between_ranks(_to_each), _between_ranks(_from_each), _batch, pairwise=True,
               batched=True),
)
_OTHER_ROWS = (
    Collective("all_reduce", "out", _mine, _total, reduces=True, joined=True, sibling="all_reduce",
               routes=("c", "functional", "dtensor", "symm-mem")),
    Collective("reduce", "out", _mine, _at_root(_total), reduces=True, rooted=True, joined=True, sibling="reduce",
               routes=("c",)),
    Collective("broadcast", "out", _at_root(_mine), lambda s: [Piece(s.root, ALL, s.elements)], rooted=True,
               joined=True, sibling="broadcast", routes=("c", "functional")),
    Collective("gather", "single", _mine, _at_root(_everyones), rooted=True, joined=True, sibling="gather",
               routes=("c",)),
    Collective("scatter", "single", _at_root(_to_each), _from_root, rooted=True, joined=True, sibling="scatter",
               routes=("c",)),
    Collective(REDISTRIBUTE, "", _placed, _redistributed, joined=True, routes=("dtensor",)),
)
# fmt: on

COLLECTIVES = {row.id: row for row in _ROWS}
"""Those of torch's classic functions."""
FORMS = COLLECTIVES | {row.id: row for row in _OTHER_ROWS}
COLLECTIVE_NAMES = tuple(dict.fromkeys(row.name for row in FORMS.values()))

FUNCTIONS = {function: row.name for row in _ROWS for function in row.functions}
"""A function of torch.distributed -> the collective that it belongs to."""
CALLED_BY = {function: [row.id for row in _ROWS if function in row.functions] for function in FUNCTIONS}
NEWER_NAMES = {"all_gather_into_tensor": "all_gather_single", "reduce_scatter_tensor": "reduce_scatter_single"}
_OTHER_NAMES = {newer: older for older, newer in NEWER_NAMES.items()} | {
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
}


@cache
def most_slots(form: str, world: int) -> int:
    """That a rank sends and receives."""
    if form == REDISTRIBUTE:
        return 2
    row, root = FORMS[form], RankShape(0, world, 0, 1)
    return len(row.sends(root)) + (0 if row.overwrites else len(row.receives(root)))


def function_name(name: str) -> str:
    """The spelling that FUNCTIONS has."""
    return _OTHER_NAMES.get(name, name)
