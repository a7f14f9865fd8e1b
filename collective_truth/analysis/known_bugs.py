"""Public reports that a finding may match. A match is a lead; the finding still counts."""

from collections.abc import Callable
from dataclasses import dataclass

from collective_truth.analysis.result import Finding
from collective_truth.plan.cases import Case, parse_case


@dataclass(frozen=True)
class KnownBug:
    backend: str
    title: str
    url: str
    matches: Callable[[Case, Finding], bool]


def _only_the_tail(case: Case, finding: Finding) -> bool:
    return all(part["ranges"] and part["ranges"][0][0] >= case.count - 64 for part in finding.parts)


KNOWN_BUGS = (
    KnownBug(
        "rccl",
        "every gather offset collapses to slot 0",
        "https://github.com/ROCm/legacy-rocm-build/issues/6565",
        lambda case, f: case.collective == "all_gather" and {"other-rank-data", "never-written"} <= set(f.kinds),
    ),
    KnownBug(
        "rccl",
        "some GPUs read float8 in the FNUZ encoding",
        "https://github.com/ROCm/rocm-systems/pull/10374",
        lambda case, f: case.dtype.startswith("float8") and case.op is not None,
    ),
    KnownBug(
        "nccl",
        "a one-rank reduction leaves its tail unprocessed, fixed in 2.29.7",
        "https://github.com/NVIDIA/nccl/issues/1950",
        lambda case, f: case.op == "premul_sum" and "never-written" in f.kinds and _only_the_tail(case, f),
    ),
    KnownBug(
        "nccl",
        "torch passes a bfloat16 factor as a float, which NCCL reads as zero",
        "https://github.com/pytorch/pytorch/issues/190745",
        lambda case, f: (case.op, case.dtype) == ("premul_sum", "bfloat16") and "zeroed" in f.kinds,
    ),
    KnownBug(
        "nccl",
        "torch works round NCCL's one-rank reduce_scatter, and the factor is not applied",
        "https://github.com/pytorch/pytorch/pull/170922",
        lambda case, f: (case.op, case.collective) == ("premul_sum", "reduce_scatter") and "wrong-op" in f.kinds,
    ),
    KnownBug(
        "gloo",
        "Gloo treats a strided view as contiguous",
        "https://github.com/pytorch/pytorch/issues/192920",
        lambda case, f: case.layout == "strided" and case.collective in ("broadcast", "all_reduce"),
    ),
    KnownBug(
        "gloo",
        "all_gather ignores the memory format",
        "https://github.com/pytorch/pytorch/issues/163483",
        lambda case, f: case.layout == "channels_last" and case.collective == "all_gather",
    ),
)


def known_bug(backend: str, finding: Finding) -> KnownBug | None:
    if finding.collective is None or "copy-broken" in finding.kinds:
        return None
    case = parse_case(finding.case)
    return next((bug for bug in KNOWN_BUGS if bug.backend == backend and bug.matches(case, finding)), None)
