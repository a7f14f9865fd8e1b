"""Public reports that a finding looks like. That is a lead; the finding still counts."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from collective_truth.analysis.result import Finding, Result
from collective_truth.plan.cases import CONJUGATE, Case, parse_case
from collective_truth.plan.dtypes import OCP_GPUS
from collective_truth.plan.model import C_ROUTE
from collective_truth.plan.placements import FLAT

_NCCL_AND_RCCL = ("nccl", "rccl")
"""They share torch's backend, and most of their own source."""


@dataclass(frozen=True)
class KnownBug:
    backends: tuple[str, ...]
    """Empty where the damage is telling enough on any."""
    title: str
    url: str
    matches: Callable[[Case, Finding, Result], bool]
    workaround: str | None = None
    """A setting that avoids it, as NAME=VALUE."""


def _alone(case: Case, result: Result) -> bool:
    return len(case.members(result.plan.nproc)) == 1


def _through_torch(finding: Finding, result: Result) -> bool:
    return result.plan.arm(finding.arm).route != C_ROUTE


def _only_the_tail(case: Case, finding: Finding) -> bool:
    return bool(finding.parts) and all(part.ranges and part.ranges[0][0] >= case.count - 64 for part in finding.parts)


def _like_10374(case: Case, finding: Finding, result: Result) -> bool:
    """A float8 average, on an AMD GPU for which RCCL's kernels use FNUZ while its host code uses OCP."""
    facts = (fact for node in result.nodes if finding.rank in node.ranks for fact in node.fingerprint.items())
    architectures = (value for name, value in facts if name.endswith(".architecture"))
    uses_fnuz = any(name.startswith("gfx") and not name.startswith(OCP_GPUS) for name in architectures)
    return uses_fnuz and case.dtype.startswith("float8") and case.op == "avg"


def _is_misdelivered(kinds: tuple[str, ...]) -> bool:
    """In a narrow type, a flipped bit can give another slot's value by chance."""
    return kinds[:1] == ("other-rank-data",) and "flipped-bits" not in kinds


def _gathered_into_slot_0(case: Case, finding: Finding, world: int) -> bool:
    """Slot 0 holds another rank's data, and no other slot got any.

    Those are not always `never-written`: torch gathers a list through a buffer of its own, with anything in it.
    """
    slots = [tuple(part.kinds) for part in finding.parts if part.role == "output"]
    every_slot = len(finding.sources) == len(case.members(world)) > 1
    return every_slot and [at for at, kinds in enumerate(slots) if _is_misdelivered(kinds)] == [0]


def _is_plain_sum(case: Case) -> bool:
    return case == Case(case.call, case.dtype, case.count, "sum") and not case.dtype.startswith("float8")


def _shows_a_zeroed_ring_order(findings: list[Finding], world: int) -> bool:
    """Whether one trial's findings are those of ranks that take every rank in the ring for rank 0."""
    if any(_is_plain_sum(parse_case(f.case)) for f in findings if f.case.startswith("all_reduce")):
        return False  # all_reduce does not read the ring's order
    misdelivered: dict[Case, set[int]] = defaultdict(set)
    for finding in (f for f in findings if "other-rank-data" in f.kinds):
        case = parse_case(finding.case)
        if case.collective == "all_gather" and _gathered_into_slot_0(case, finding, world):
            return True
        # A few small sums can equal another rank's by chance.
        if case.collective == "reduce_scatter" and _is_misdelivered(finding.kinds) and finding.wrong >= 16:
            misdelivered[case].add(finding.rank)
    # Every rank gets the first rank's sum, so that one alone is right.
    return any(ranks == set(case.members(world)[1:]) for case, ranks in misdelivered.items())


def _like_6565(case: Case, finding: Finding, result: Result) -> bool:
    """Judged over the whole arm, since one rank's finding can be as plain as an unwritten slot."""
    if case.collective not in ("all_gather", "reduce_scatter"):
        return False
    arm = next(arm for arm in result.arms if arm.name == finding.arm)
    if arm.zeroed_ring_order is None:
        arm.zeroed_ring_order = any(_shows_a_zeroed_ring_order(t.findings, result.plan.nproc) for t in arm.trials)
    return arm.zeroed_ring_order


def _like_194457(case: Case, finding: Finding, result: Result) -> bool:
    length = {"S0.S0": case.count, "S1.S1": case.columns}.get(str(case.placed), 0)
    return case.mesh == FLAT and length % result.plan.nproc > 0


KNOWN_BUGS = (
    KnownBug(
        _NCCL_AND_RCCL,
        "a one-rank reduction leaves its tail unprocessed, fixed in NCCL 2.29.7",
        "https://github.com/NVIDIA/nccl/issues/1950",
        lambda case, f, run: (
            case.op in ("avg", "premul_sum")
            and _alone(case, run)
            and "never-written" in f.kinds
            and _only_the_tail(case, f)
        ),
    ),
    KnownBug(
        _NCCL_AND_RCCL,
        "torch passes a bfloat16 factor as a float, which the library reads as zero",
        "https://github.com/pytorch/pytorch/issues/190745",
        lambda case, f, run: (
            (case.op, case.dtype) == ("premul_sum", "bfloat16") and "zeroed" in f.kinds and _through_torch(f, run)
        ),
    ),
    KnownBug(
        _NCCL_AND_RCCL,
        "torch works round NCCL's one-rank reduce_scatter, and the factor is not applied",
        "https://github.com/pytorch/pytorch/pull/170922",
        lambda case, f, run: (
            (case.op, case.collective) == ("premul_sum", "reduce_scatter")
            and _alone(case, run)
            and "wrong-op" in f.kinds
            and _through_torch(f, run)
        ),
    ),
    KnownBug(
        _NCCL_AND_RCCL,
        "all_gather ignores the memory format",
        "https://github.com/pytorch/pytorch/issues/163483",
        lambda case, f, run: (case.layout, case.collective) == ("channels_last", "all_gather") and f.kind == "permuted",
    ),
    KnownBug(
        ("gloo",),
        "Gloo treats a tensor that is not contiguous as if it were",
        "https://github.com/pytorch/pytorch/issues/192920",
        lambda case, f, run: (
            case.layout not in (None, CONJUGATE) and case.collective in ("broadcast", "reduce", "scatter")
        ),
    ),
    KnownBug(
        ("gloo",),
        "Gloo's float16 sum now and then keeps one of its terms",
        "https://github.com/pytorch/pytorch/issues/152300",
        lambda case, f, run: (
            (case.dtype, case.values) == ("float16", "any_finite")
            and "contribution-missing" in f.kinds
            and 1000 * f.wrong < case.count
        ),
    ),
    KnownBug(
        (),
        "DTensor gathers uneven shards over a flattened mesh as if they had been cut once",
        "https://github.com/pytorch/pytorch/pull/194457",
        _like_194457,
    ),
    KnownBug(
        (),
        "on two Radeon cards RCCL's ring order stays zero, so every offset collapses to slot 0",
        "https://github.com/ROCm/legacy-rocm-build/issues/6565",
        _like_6565,
    ),
    KnownBug(
        ("rccl",),
        "RCCL writes a float8 average's factor in the OCP encoding, and this GPU reads it as FNUZ, which halves it",
        "https://github.com/ROCm/rocm-systems/pull/10374",
        _like_10374,
    ),
)


_MSCCL_ONE_PASS = KnownBug(
    ("rccl",),
    "MSCCL's one-pass all_reduce in ROCm 6.0 to 6.2 gives the ranks different last bits, all within rounding",
    "https://github.com/ROCm/rccl/pull/1375",
    # Our own sums are exact in any order, or are allowed to round, so a finding is never this fault.
    lambda case, f, run: False,
    workaround="RCCL_MSCCL_ENABLE=0",
)
# (RCCL's version, ranks) -> the sizes in bytes for which it ships such an algorithm.
_MSCCL_ONE_PASS_SIZES = {
    ("2.18", 8): range(1, 20_481),
    ("2.18", 16): range(1, 8_192),
    ("2.20", 4): range(2_048, 13_313),
    ("2.20", 8): range(1, 25_600),
    ("2.20", 16): range(1, 8_192),
}


def known_rounding_difference(
    library: str | None, version: str | None, ranks: int, collective: str, nbytes: int
) -> KnownBug | None:
    """Returns the known bug by which this call's ranks may get results that differ in their last bits.

    `library` is a title such as "RCCL", `version` is like "2.20.5", and `collective` is like "all_reduce". The bug
    explains only a floating-point result that is within rounding on every rank, which the caller must check.
    """
    release = re.match(r"\d+\.\d+", version or "")
    if library != "RCCL" or collective != "all_reduce" or release is None:
        return None
    return _MSCCL_ONE_PASS if nbytes in _MSCCL_ONE_PASS_SIZES.get((release[0], ranks), ()) else None


def known_bug(result: Result, finding: Finding) -> KnownBug | None:
    if finding.collective is None or "copy-broken" in finding.kinds:
        return None
    case = parse_case(finding.case)
    possible = (bug for bug in KNOWN_BUGS if not bug.backends or result.plan.backend_of(finding.arm) in bug.backends)
    return next((bug for bug in possible if bug.matches(case, finding, result)), None)
