"""A case is one checked call. Its id says everything about it, and parses back."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.collectives import FORMS, REDISTRIBUTE, Collective, RankShape
from collective_truth.plan.dtypes import DTYPES, OPS, has_exact_truth
from collective_truth.plan.placements import GRID, MESHES, PLACEMENTS, Redistribution
from collective_truth.plan.programs import GROUPED, MIXED, MODES

CONJUGATE = "conjugate"
"""A contiguous view with torch's conj bit set: its memory holds the conjugates of its values."""
LAYOUTS = ("strided", "transposed", "channels_last", CONJUGATE)
SIDES = ("both", "in", "out", "odd_ranks")
NO_CALL = "no_call"
"""A mode that prepares and checks memory with no collective in between."""
VALUES = ("special", "nan_first", "nan_last", "full_range", "any_finite")
TWIN = "twin"
"""A second communicator of all the ranks."""
GROUPS = {"evens": slice(0, None, 2), "tail": slice(1, None), TWIN: slice(None)}
MAX_COUNT = 2**40
MAX_LAYOUT_COUNT = 2**20

COMPILED, DEVICE_SCALAR = "compiled", "device_scalar"
ROUTES_WITH = {GROUPED: ("c", "coalesced"), MIXED: ("c",), COMPILED: ("functional",), DEVICE_SCALAR: ("c",)}
"""A mode or a `via` that only some routes have -> those."""

_CHOICES = {
    **{"op": OPS, "layout": LAYOUTS, "side": SIDES, "values": VALUES, "group": GROUPS},
    **{"mode": (*MODES, GROUPED, MIXED, NO_CALL), "via": (COMPILED, DEVICE_SCALAR)},
    **{"mesh": MESHES, "placed": PLACEMENTS, "to": PLACEMENTS},
}


_LISTED = re.compile(r"ranks(_(0|[1-9][0-9]{0,5}))+")
"""Any other group, such as ranks_0_2."""


def group_of(members: Iterable[int]) -> str:
    return "_".join(["ranks", *map(str, members)])


@lru_cache(maxsize=1024)
def members_of(group: str | None, world: int) -> Sequence[int]:
    """Empty for a listed group that does not fit."""
    if group is None or group in GROUPS:
        return range(world)[GROUPS[group]] if group else range(world)
    listed = sorted(set(map(int, group.split("_")[1:])))
    return tuple(listed) if listed[-1] < world else ()


@dataclass(frozen=True)
class Case:
    call: str
    """A row of the collectives table, such as "all_gather.single"."""
    dtype: str
    count: int
    """Elements in each slot: what one rank sends to one other."""
    op: str | None = None
    root: int | None = None
    offset: int = 0
    """Elements by which every tensor is moved off its 256-byte boundary."""
    in_place: bool = False
    layout: str | None = None
    side: str | None = None
    """Which tensors have the layout."""
    mode: str | None = None
    values: str | None = None
    group: str | None = None
    via: str | None = None
    """Under torch.compile; or with the factor of a pre-multiplied sum in device memory."""
    columns: int = 0
    """This and the rest are of a redistribution, whose `count` is the rows of the whole tensor."""
    mesh: str | None = None
    placed: str | None = None
    to: str | None = None

    @property
    def row(self) -> Collective:
        return FORMS[self.call]

    @property
    def elements(self) -> int:
        """At most, in one slot."""
        return self.count * (self.columns or 1) + 2 * (self.row.form == "uneven")

    def is_offered_by(self, route: str) -> bool:
        """Whether that route has such calls at all. It may still be unable to make this one."""
        limits = (self.row.routes, ROUTES_WITH.get(self.mode or ""), ROUTES_WITH.get(self.via or ""))
        return all(route in routes for routes in limits if routes)

    def shape(self, me: int, world: int) -> RankShape:
        change = Redistribution(self.columns, self.placed, self.to) if self.placed and self.to else None
        return RankShape(me, world, self.root or 0, self.count, change)

    def in_round(self, number: int) -> "Case":
        """The calls of a group differ. Any other mode makes the same one each time."""
        if self.mode not in (GROUPED, MIXED) or not (place := number % 4):
            return self
        count = (self.count // 2 + 1, self.count + 3, 1)[place - 1]
        if self.mode == GROUPED:
            return replace(self, count=count)
        call, dtype, op = _MIXED_IN[place - 1]
        return Case(call, dtype, count, op, group=self.group)

    @property
    def collective(self) -> str:
        return self.row.name

    @cached_property
    def id(self) -> str:
        words = [self.call, self.dtype, f"n={self.count}"]
        for name, default in _OPTIONS.items():
            if (value := getattr(self, name)) != default:
                words.append(name if value is True else f"{name}={value}")
        return "/".join(words)

    @property
    def is_one_sided(self) -> bool:
        """Some ranks meet its layout in this call before others do, or never."""
        return self.side == "odd_ranks" or (self.side in ("in", "out") and (self.row.rooted or self.row.pairwise))

    @property
    def depends_on_encoding(self) -> bool:
        """Whether it is a float8 reduction whose right bytes differ between the OCP and FNUZ encodings."""
        multiplies = self.op in ("product", "premul_sum")
        return self.dtype.startswith("float8") and (multiplies or self.values == "any_finite")

    def is_of(self, name: str) -> bool:
        """`name` is a collective, or one form of it."""
        return name in (self.collective, self.call)

    def members(self, world: int) -> Sequence[int]:
        return members_of(self.group, world)

    def obstacle(self, world: int) -> str | None:
        """Why this case has no meaning at this world size, or None."""
        row, dtype, size = self.row, DTYPES[self.dtype], len(self.members(world))
        if not 0 <= self.count <= MAX_COUNT or not 0 <= self.offset < 256:
            return f"the count must be from 0 to {MAX_COUNT}, and the offset from 0 to 255"
        if size < 1 + (row.pairwise or row.form == "uneven") or (self.group not in (None, TWIN) and size == world):
            return "it needs more ranks"
        if self.call == REDISTRIBUTE:
            return self._obstacle_to_redistribution(world)
        if self.columns or self.mesh or self.placed or self.to:
            return f"only {REDISTRIBUTE} takes columns, a mesh and placements"
        if self.via == DEVICE_SCALAR and self.op != "premul_sum":
            return "only premul_sum has a scalar"
        if self.mode in (GROUPED, MIXED) and (self.layout or self.values):
            return f"mode={self.mode} takes no layout or edge values"
        if row.reduces != (self.op is not None) or row.rooted != (self.root is not None):
            return "reductions, and only they, take an op; rooted collectives, and only they, take a root"
        if self.root is not None and not 0 <= self.root < size:
            return f"its root must be below {size}"
        if self.op and not has_exact_truth(dtype, self.op, size):
            return f"{self.op} of {self.dtype} has no single right answer at {size} ranks"
        if self.in_place and (not row.may_overlap or self.layout):
            return "it has no in-place form"
        if (self.layout is None) != (self.side is None):
            return "a layout and a side go together"
        if self.layout and (row.form == "uneven" or not 0 < self.count <= MAX_LAYOUT_COUNT):
            return f"layouts need even slots of 1 to {MAX_LAYOUT_COUNT} elements"
        if self.layout == CONJUGATE and dtype.kind != "complex":
            return "only a complex tensor has a conjugate view"
        if self.mode in ("late", "graph") and row.pairwise:
            return f"it has no {self.mode} form"
        return None if self._values_apply(size) else f"values={self.values} does not apply to it"

    def _obstacle_to_redistribution(self, world: int) -> str | None:
        placed, to, dtype = self.placed, self.to, DTYPES[self.dtype]
        if not (placed and to and self.columns > 0 < self.count <= MAX_LAYOUT_COUNT // self.columns):
            return f"it needs placed=, to= and columns=, and from 1 to {MAX_LAYOUT_COUNT} elements"
        if self.root is not None or self.in_place or self.layout or self.side or self.values or self.group or self.via:
            return "it takes no root, layout, edge values or group, and is never in place"
        if "P" in to or ("." in placed) != ("." in to) or self.mesh == (None if "." in placed else GRID):
            return "its placements must both fit the mesh, and the second cannot be partial"
        if ("P" in placed) != (self.op is not None):
            return "partial placements, and only they, take an op"
        # An average over two dimensions of a mesh is rounded twice.
        exact = self.op in ("sum", "product", "min", "max") or (self.op == "avg" and world.bit_count() == 1)
        if self.op and not (exact and dtype.kind != "bool" and has_exact_truth(dtype, self.op, world)):
            return f"a partial {self.op} of {self.dtype} has no single right answer at {world} ranks"
        return None

    def _values_apply(self, size: int) -> bool:
        dtype = DTYPES[self.dtype]
        wide_float = dtype.kind == "float" and dtype.itemsize > 1
        match self.values, self.op:
            case None, _:
                return True
            case ("special", None) | ("any_finite", "sum"):
                return dtype.kind != "bool"
            case "special", "min" | "max":
                return wide_float or dtype.kind in ("int", "uint")
            case "special", "sum":
                return wide_float
            case "full_range", "sum":
                # Beyond this, the error bound of the sum is no longer small.
                return wide_float and size <= 2 ** (dtype.precision - 3)
            case "nan_first" | "nan_last", "min" | "max":
                return wide_float and size > 1
        return False


_MIXED_IN = (
    ("all_gather.single", "int32", None),
    ("reduce_scatter.single", "float32", "sum"),
    ("all_to_all.list", "uint8", None),
)
PLAIN_GATHER = Case("all_gather.list", "float32", 64)
KERNEL_THRESHOLD = 64 << 20
"""Bytes in a case, below which staging through the host costs less than loading the kernel."""


def controls(worked: Iterable[Case], kernel_used: bool) -> list[tuple[Case, str]]:
    """Each control's case and fault.

    The case is the smallest call known to work in which every rank has an output, and one flipped bit is wrong beyond
    doubt. The kernel gets one of its own, with the bit in the middle, where the host would not come upon it.
    """
    plain = (case for case in worked if case == Case(case.call, case.dtype, case.count, case.op))
    exact = (case for case in plain if case.count and case.op != "avg" and case.dtype != "bool")
    small = min(exact, key=lambda case: case.count, default=PLAIN_GATHER)
    large = replace(small, count=small.count + KERNEL_THRESHOLD // DTYPES[small.dtype].itemsize)
    by_host = (small, "first-call@all")
    return [by_host, (large, f"first-call@all:calls=1,at={large.count // 2}")] if kernel_used else [by_host]


_OPTIONS = {field.name: field.default for field in fields(Case)[3:]}


@lru_cache(maxsize=1 << 14)
def parse_case(text: str) -> Case:
    try:
        call, dtype, count, *rest = text.split("/")
        options: dict[str, object] = {}
        for name, _, value in (word.partition("=") for word in rest):
            require_known("case option", name, _OPTIONS)
            if name == "group" and _LISTED.fullmatch(value):
                options[name] = value
            elif name in _CHOICES:
                options[name] = require_known(name, value, _CHOICES[name])
            else:
                options[name] = True if name == "in_place" else int(value)
        call, dtype = require_known("collective", call, FORMS), require_known("dtype", dtype, DTYPES)
        return Case(call, dtype, int(count.removeprefix("n=")), **options)  # type: ignore[arg-type]
    except ValueError:
        raise UsageError(f"{text!r} is not a case id. One looks like all_reduce/float32/n=64/op=sum") from None
