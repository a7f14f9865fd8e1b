"""The paths by which RCCL bypasses the ring and the tree, and how each shows in its log.

On MI300X and later they carry most calls. None of them writes the usual `Bytes -> Algo` line.
"""

import re
from collections.abc import Iterator, Mapping

from collective_truth.backends.base import Tuning
from collective_truth.backends.call_log import parse_call

DDA, DIRECT, MSCCL, MSCCLPP = "DDA", "DIRECT", "MSCCL", "MSCCL++"

OFF_SWITCHES: Mapping[str, Mapping[str, str]] = {
    DDA: {"RCCL_DDA_ENABLE": "0"},
    DIRECT: {
        "RCCL_DIRECT_ALLGATHER_DISABLE": "1",
        "RCCL_DIRECT_ALLGATHER_THRESHOLD": "-1",  # for releases without the switch above
        "RCCL_DIRECT_REDUCE_SCATTER_DISABLE": "1",
    },
    MSCCL: {"RCCL_MSCCL_ENABLE": "0"},
    MSCCLPP: {"RCCL_MSCCLPP_ENABLE": "0"},
}
"""Each path, with the settings that turn it off."""

DDA_SET_UP = re.compile(r"NCCL INFO ncclDda(?:IpcCommInit: scratch|FabricCommInit: nRanks) \d")

_DDA_CALL = re.compile(
    r"NCCL INFO (\w{1,32}): taking DDA ([\w() -]{1,40}) path: [\w= ]{1,120}?(?:bytes|totalBytes)=(\d{1,20})"
)
_SELECTED = re.compile(r"NCCL INFO (\w{1,32}) impl selected: algo ([\w*-]{1,32})")
_SELECTED_NAMES = {"DDA-IPC": DDA, "Hier": "HIERARCHICAL"}
# These go on to the usual queue, which logs what really ran.
_ONLY_AN_INTENTION = ("RING*", "SYM", "CE")
# Lines that only say why this path is off begin with the same words.
_DIRECT_CALL = re.compile(
    r"NCCL INFO RCCL DIRECT (ALLGATHER|REDUCE-SCATTER) (?:count = |recvcount=)\d{1,20},? msgSize ?= ?([1-9]\d{0,19})"
)
_DIRECT_COLLECTIVES = {"ALLGATHER": "AllGather", "REDUCE-SCATTER": "ReduceScatter"}
_MSCCL_CALL = re.compile(r"NCCL INFO (mscclFunc|mscclpp_nccl)\w{1,20}: opCount [^\n\]]{1,220}\]")


def bypassing_calls(text: str) -> set[Tuning]:
    """Returns one entry for each collective, size and path that the log shows."""
    found = {*_dda_calls(text), *_direct_calls(text), *_msccl_calls(text)}
    with_sizes = {(call.collective, call.algorithm) for call in found}
    for collective, name in set(_SELECTED.findall(text)):
        path = _SELECTED_NAMES.get(name, name.upper())
        if name not in _ONLY_AN_INTENTION and (collective, path) not in with_sizes:
            found.add(Tuning(collective, 0, path, "", 0))
    return found


def _dda_calls(text: str) -> Iterator[Tuning]:
    for collective, variant, size in set(_DDA_CALL.findall(text)):
        protocol = next((word for word in variant.split() if word in ("LL", "LL128")), "")
        yield Tuning(collective, int(size), DDA, protocol, 0)


def _direct_calls(text: str) -> Iterator[Tuning]:
    for name, size in set(_DIRECT_CALL.findall(text)):
        yield Tuning(_DIRECT_COLLECTIVES[name], int(size), DIRECT, "", 0)


def _msccl_calls(text: str) -> Iterator[Tuning]:
    for match in _MSCCL_CALL.finditer(text):
        if call := parse_call(match[0]):
            # NCCL's own lines give the size of all the slots together for these two.
            slots = call.ranks if call.collective in ("AllGather", "ReduceScatter") else 1
            path = MSCCL if match[1] == "mscclFunc" else MSCCLPP
            yield Tuning(call.collective, call.nbytes * slots, path, "", 0)
