"""The nccl-tests or rccl-tests command that makes the same call, where one can."""

import shlex

from collective_truth.evidence.withheld import recorded_value
from collective_truth.narrow.lab import Setup
from collective_truth.plan.dtypes import DTYPES

# Call -> the program, and whether its size counts every rank's slot. Those that do round slots down to 16 bytes.
_PROGRAMS = {
    "all_gather.list": ("all_gather_perf", True),
    "all_gather.single": ("all_gather_perf", True),
    "all_reduce": ("all_reduce_perf", False),
    "reduce": ("reduce_perf", False),
    "broadcast": ("broadcast_perf", False),
    "reduce_scatter.list": ("reduce_scatter_perf", True),
    "reduce_scatter.single": ("reduce_scatter_perf", True),
    "all_to_all.list": ("alltoall_perf", True),
    "all_to_all.single": ("alltoall_perf", True),
    "gather": ("gather_perf", True),
    "scatter": ("scatter_perf", True),
    "send_recv": ("sendrecv_perf", False),
}
_TYPES = {
    "float16": "half",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}
_OPS = {"sum": "sum", "product": "prod", "min": "min", "max": "max", "avg": "avg", "premul_sum": "mulsum"}


def perf_command(setup: Setup, backend: str) -> str | None:
    case = setup.case
    special = case.layout or case.mode or case.values or case.group or case.offset or setup.earlier
    if backend not in ("nccl", "rccl") or special or case.call not in _PROGRAMS or case.dtype in ("bool", "complex64"):
        return None
    program, all_slots = _PROGRAMS[case.call]
    nbytes = case.count * DTYPES[case.dtype].itemsize
    if (all_slots and nbytes % 16) or not nbytes or (case.op and case.op not in _OPS):
        return None
    nbytes *= setup.nproc if all_slots else 1
    words = [program, "-b", nbytes, "-e", nbytes, "-g", setup.nproc, "-d", _TYPES.get(case.dtype, case.dtype), "-c", 1]
    words += ["-o", _OPS[case.op]] if case.op else []
    words += ["-r", case.root] if case.root is not None and not case.row.pairwise else []
    variables = (f"{name}={shlex.quote(recorded_value(name, value))}" for name, value in setup.variables)
    return " ".join([*variables, *map(str, words)])
