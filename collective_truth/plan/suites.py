"""Named lists of cases, and the choice of cases from the command line."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.cases import COMPILED, CONJUGATE, DEVICE_SCALAR, GROUPS, LAYOUTS, MODES, SIDES, VALUES, Case
from collective_truth.plan.collectives import COLLECTIVES, FORMS, REDISTRIBUTE, Collective, RankShape
from collective_truth.plan.dtypes import DTYPES, OPS
from collective_truth.plan.model import DEFAULT_ROUTE
from collective_truth.plan.placements import changes
from collective_truth.plan.programs import GROUPED, MIXED
from collective_truth.plan.spelling import collective_names, dtype_names, names_in, parse_counts

_EVERY = tuple(COLLECTIVES.values())
_REDUCTIONS = tuple(row for row in _EVERY if row.reduces)
_MAIN = tuple(COLLECTIVES[call] for call in ("all_gather.single", "all_reduce", "reduce_scatter.single"))
_GRID_LIMIT = 4 * 65_535  # some accelerators launch at most 65,535 blocks
_SIZES = (256, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
"""In bytes. Libraries choose protocols, algorithms and staging buffers by size."""
_TWO_SHOT_FROM = 256 << 10
_16_BIT = ("bfloat16", "float16")
_OTHER_CLASSES = ("bool", "uint8", "int64", "float8_e4m3fn", "float32", "complex64")
"""One dtype of each remaining class."""


def grid(
    rows: Iterable[Collective],
    dtypes: Iterable[str],
    counts: Iterable[int],
    ops: Iterable[str] = ("sum",),
    roots: Iterable[int] = (0,),
    **options: Any,
) -> Iterator[Case]:
    """Every combination. Ops apply only to reductions, and roots only to rooted collectives."""
    for row, dtype, count in product(rows, dtypes, counts):
        for op, root in product(ops if row.reduces else [None], roots if row.rooted else [None]):
            yield Case(row.id, dtype, count, op, root, **options)


def _at_every_size(rows: Iterable[Collective], dtypes: Iterable[str], world: int, **options: Any) -> Iterator[Case]:
    """A rank's larger side is just above each size, so memory does not grow with the world.

    Slots are whole 16-byte vectors, since custom kernels hand any other length to the library.
    """
    shape = RankShape(me=0, world=world, root=0, elements=1)
    for row, dtype in product(rows, dtypes):
        slots = max(len(row.sends(shape)), len(row.receives(shape)), 1)
        counts = [(size // slots // 16 + 1) * 16 // DTYPES[dtype].itemsize for size in _SIZES]
        yield from grid([row], [dtype], counts, **options)


def _two_shot(dtypes: Iterable[str], sizes: Iterable[int], world: int, **options: Any) -> Iterator[Case]:
    """All-reduces of just above each size, which split into whole 16-byte vectors for every rank.

    Above 256 KiB, RCCL's DDA gives each rank a part to sum, and hands any other length to the ring.
    """
    step = 16 * world
    for dtype, size in product(dtypes, sizes):
        count = (size // step + 1) * step // DTYPES[dtype].itemsize
        yield Case("all_reduce", dtype, count, "sum", **options)


def _upstream(world: int) -> Iterator[Case]:
    for dtype, count in product(("float32", "float16", "bfloat16"), (1, 2, 64, 4096)):
        yield Case("all_gather.list", dtype, count)
        yield Case("all_gather.single", dtype, count)


def _quick(world: int) -> Iterator[Case]:
    yield from grid(_EVERY, ["float32"], (4096, 33, 1), ("sum", "avg"), (0, world - 1))
    yield from grid(_EVERY, ["bfloat16"], [1000], ("sum", "avg"))
    yield from grid(_EVERY, ["int32", "int64"], [257], ("sum", "max"))
    yield from grid(_MAIN, ["float32"], [_GRID_LIMIT + 7])
    yield from _two_shot(["bfloat16"], [_TWO_SHOT_FROM], world)
    yield from grid(_MAIN, ["float32"], [64], mode="late")


def _standard(world: int) -> Iterator[Case]:
    around_powers = [2**power + step for power in range(7, 19) for step in (-1, 0, 1)]
    around_vectors = [4096 + vector + step for vector in (-16, 0, 16) for step in (-1, 0, 1)]
    yield from grid(_EVERY, DTYPES, [37], OPS, range(min(world, 4)))
    yield from grid(_EVERY, ["float32"], [37], roots=range(world))
    yield from grid(_EVERY, ["float32"], range(65), ("sum", "avg"))
    yield from grid(_MAIN, ["uint8", "bfloat16"], range(65))
    yield from grid(_EVERY, ["float32"], [*around_powers, _GRID_LIMIT - 1, _GRID_LIMIT, _GRID_LIMIT + 1])
    yield from grid([COLLECTIVES["all_reduce"]], ["float32"], around_powers, OPS)
    yield from grid(_EVERY, ["uint8", "float16"], around_vectors)
    for offset in (1, 3):
        yield from grid(_EVERY, ["uint8", "float16", "float32"], (5, 4099), offset=offset)
    yield from grid(_MAIN, ["uint8", "bfloat16", "float32"], (1, 33, 4096, 65_537), ("sum", "avg"), in_place=True)
    for group in GROUPS:
        yield from grid(_EVERY, ["float32"], (33, 4096), group=group)
    yield from grid(_EVERY, ["float32"], [2**22 // world + 1])  # 16 MiB fills every channel
    yield from grid(_MAIN, DTYPES, [70_001])
    yield from _at_every_size(_EVERY, ["float32"], world)
    yield from _at_every_size(_MAIN, _16_BIT, world)
    yield from _two_shot(["float32", *_16_BIT], [_TWO_SHOT_FROM, 4 << 20], world)
    yield from _two_shot(["bfloat16"], [16 << 20], world)
    yield from _at_every_size([COLLECTIVES["all_reduce"]], _OTHER_CLASSES, world)
    # Few libraries reduce float8, but more can move it.
    yield from _at_every_size([COLLECTIVES["all_gather.single"]], ["float8_e4m3fn"], world)


def _ordering(world: int) -> Iterator[Case]:
    for mode in MODES:
        yield from grid(_EVERY, ["float32"], (33, 4096, 2**19 // world + 1), mode=mode)
        yield from grid(_MAIN, ("bfloat16", *_OTHER_CLASSES), [1000], mode=mode)
        yield from _at_every_size(_MAIN, _16_BIT, world, mode=mode)
        yield from _two_shot(["bfloat16"], [_TWO_SHOT_FROM], world, mode=mode)


def _layouts(world: int) -> Iterator[Case]:
    for layout, side in product(LAYOUTS, SIDES):
        # One tensor is both input and output where the result overwrites it.
        rows = [row for row in _EVERY if not (row.overwrites and side in ("in", "out"))]
        yield from grid(rows, ["complex64" if layout == CONJUGATE else "float32"], (48, 4800), layout=layout, side=side)


def _numerics(world: int) -> Iterator[Case]:
    rows = (*_MAIN, COLLECTIVES["broadcast"], COLLECTIVES["reduce"], COLLECTIVES["all_to_all.single"])
    for values in VALUES:
        counts = [2**15] if values == "any_finite" else [13, 64, 4099]  # a whole tile of distinct values in any dtype
        yield from grid(rows, DTYPES, counts, ("sum", "min", "max"), values=values)


def _large(world: int) -> Iterator[Case]:
    split = [COLLECTIVES[call] for call in ("all_gather.single", "reduce_scatter.single", "all_to_all.single")]
    whole = [COLLECTIVES[call] for call in ("all_reduce", "broadcast")]
    for dtype, elements in (("float32", 2**26), ("uint8", 2**31 - 2), ("uint8", 2**31), ("float16", 2**31 + 8)):
        yield from grid(whole, [dtype], [elements + 1])
        yield from grid(split, [dtype], [elements // world + 1])
    yield from grid([*whole, COLLECTIVES["send_recv"]], ["uint8"], [2**32 + 17])


def redistributions(dtype: str, rows: int, columns: int, op: str = "sum") -> Iterator[Case]:
    for mesh, placed, to in changes():
        yield Case(
            REDISTRIBUTE,
            dtype,
            rows,
            op if "P" in placed else None,
            None,
            0,
            columns=columns,
            mesh=mesh,
            placed=placed,
            to=to,
        )


def siblings(case: Case) -> Iterator[Case]:
    """Like cases, that only some routes can make."""
    forms = [case, *(replace(case, call=row.id) for row in FORMS.values() if row.sibling == case.call)]
    yield from forms[1:]
    yield from (replace(form, via=DEVICE_SCALAR) for form in forms if case.op == "premul_sum")
    yield from (replace(form, mode=mode) for form in forms for mode in (GROUPED, MIXED) if case.mode == "late")


def _compiled(rows: Iterable[str], dtype: str, count: int, **options: Any) -> Iterator[Case]:
    """Few, since each takes seconds."""
    return grid([FORMS[row] for row in rows], [dtype], [count], via=COMPILED, **options)


def _for_other_routes(suite: str, world: int) -> Iterator[Case]:
    """What has no sibling among a suite's own cases."""
    traceable = ("all_gather.single", "all_reduce.out", "reduce_scatter.single", "all_to_all.single", "broadcast.out")
    if suite == "quick":
        yield from _compiled(traceable[:3], "float32", 33)
        yield from (case for case in redistributions("float32", 5, 3) if not case.mesh)
        yield from grid([FORMS["all_reduce.out"]], ["float32"], [_SIZES[3] // 4])  # registration pays only when large
    if suite == "standard":
        yield from _compiled([*traceable, "all_to_all.uneven"], "bfloat16", 4099)
        # Uneven; even; with ranks that get nothing; and even along one dimension of a mesh but not along both.
        for rows, columns in ((5, 3), (4 * world, 2 * world), (1, 2), (3 * world // 2, 7)):
            yield from redistributions("float32", rows, columns)
        yield from redistributions("bfloat16", 1031, 37, "avg")
        yield from (case for op in ("min", "max", "product") for case in redistributions("int32", 7, 5, op) if case.op)
    if suite == "layouts":
        yield from _compiled(traceable, "float32", 48, layout="transposed", side="in")
    if suite == "ordering":
        yield from (replace(case, mode="late") for case in redistributions("float32", 37, 8))


def serving_cases() -> Iterator[Case]:
    """What tensor parallelism sends at a hidden size of 4,096: one token, a decode batch, and a prefill."""
    return grid(_MAIN, ["bfloat16", "float16"], (4096, 16 * 4096, 512 * 4096))


def preflight_cases() -> Iterator[Case]:
    """Few and small, and only what every library offers."""
    yield from grid([*_MAIN, COLLECTIVES["broadcast"]], ["float32", "bfloat16"], (33, 4096))
    yield from grid([COLLECTIVES["all_reduce"]], ["float32"], [_GRID_LIMIT + 7])


SUITES: dict[str, Callable[[int], Iterator[Case]]] = {
    "quick": _quick,
    "upstream": _upstream,
    "standard": _standard,
    "ordering": _ordering,
    "layouts": _layouts,
    "numerics": _numerics,
    "large": _large,
}


def suite_name(given: object) -> str | None:
    """One name for any number of suites, such as "quick+layouts"."""
    names = (require_known("suite", name, (*SUITES, "all")) for name in names_in(given))
    return "+".join(dict.fromkeys(names)) or None


def suite_cases(
    suite: str | Sequence[str],
    world: int,
    collectives: Sequence[str] = (),
    dtypes: Sequence[str] = (),
    counts: Sequence[int | str] = (),
    routes: Collection[str] = (DEFAULT_ROUTE,),
) -> list[Case]:
    """Each suite's cases in turn, narrowed to `collectives`, and with `dtypes` and `counts` in place of its own."""
    everyday = [name for name in SUITES if name != "large"]
    asked = (suite_name(suite) or "quick").split("+")
    suites = dict.fromkeys(name for word in asked for name in (everyday if word == "all" else [word]))
    cases = [case for name in suites for case in _of_suite(name, world, collective_names(collectives), routes)]
    if names := dtype_names(dtypes):
        cases = [replace(case, dtype=name) for case in cases for name in names]
    if sizes := parse_counts(counts):
        cases = [replace(case, count=count) for case in cases for count in sizes]
    usable = [case for case in dict.fromkeys(cases) if not case.obstacle(world)]
    if not usable:
        raise UsageError(f"no case is left to run. For {cases[0].id}, {cases[0].obstacle(world)}")
    return usable


def offered(cases: Iterable[Case], routes: Collection[str]) -> list[Case]:
    return [case for case in cases if any(map(case.is_offered_by, routes))]


def _of_suite(suite: str, world: int, collectives: Sequence[str], routes: Collection[str]) -> list[Case]:
    cases = list(SUITES[suite](world))
    if set(routes) != {DEFAULT_ROUTE}:
        cases += offered(
            [*(like for case in cases for like in siblings(case)), *_for_other_routes(suite, world)], routes
        )
    if suite != "upstream":  # which keeps the reporter's order
        order = list(FORMS)
        cases.sort(key=lambda case: order.index(case.call))
    return [case for name in collectives for case in _of_collective(name, cases)] if collectives else cases


def _of_collective(name: str, cases: list[Case]) -> list[Case]:
    if chosen := [case for case in cases if case.is_of(name)]:
        return chosen
    if name == REDISTRIBUTE:
        return list(redistributions("float32", 5, 3))
    rows = [row for row in _EVERY if row.name == name] or [FORMS[name]]
    shapes = dict.fromkeys((case.dtype, case.count) for case in cases)
    return [case for dtype, count in shapes for case in grid(rows, [dtype], [count])]
