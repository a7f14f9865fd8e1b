"""The line that NCCL and RCCL write for each call when `NCCL_DEBUG_SUBSYS` includes COLL."""

import re
from typing import NamedTuple

from collective_truth.backends.c_api import NCCL_API, OPS
from collective_truth.plan.dtypes import DTYPES

_CALL = re.compile(
    r"NCCL INFO (?:mscclFunc|mscclpp_nccl)?(?P<collective>[\w-]{1,40}): opCount (?P<op_count>[0-9a-f]{1,16}) "
    r"sendbuff \S{1,20} recvbuff \S{1,20} (?:acc (?P<bias>\S{1,20}) )?count (?P<count>\d{1,15}) "
    r"datatype (?P<dtype>\d{1,2}) op (?P<op>-?\d{1,12}) root (?P<root>-?\d{1,6}) "
    r"comm (?P<communicator>\S{1,20}) \[nranks=(?P<ranks>\d{1,6})\]"
    r"(?: stream \S{1,20} task \d{1,10} globalrank (?P<rank>\d{1,6}))?"
)
_DTYPES = dict(enumerate(NCCL_API.types))
_OPS = {number: name for name, number in OPS.items()}


class LoggedCall(NamedTuple):
    collective: str
    """As the library names it, such as AllReduce, whichever of RCCL's paths carried it."""
    op_count: int
    elements: int
    dtype: str
    op: str
    root: int
    """Of a send or a receive, the peer."""
    communicator: str
    """Its address, which means nothing in another process."""
    ranks: int
    rank: int | None
    """The caller's rank in that communicator. Only RCCL gives it."""
    has_bias: bool
    """RCCL can add a further buffer to an all-reduce's result."""

    @property
    def nbytes(self) -> int:
        """The size of its elements, or 0 if the dtype is unknown."""
        return self.elements * DTYPES[self.dtype].itemsize if self.dtype in DTYPES else 0


def parse_call(message: str) -> LoggedCall | None:
    """Returns None unless the message, which starts at `NCCL INFO`, describes a whole call."""
    match = _CALL.match(message)
    if match is None:
        return None
    return LoggedCall(
        collective=match["collective"],
        op_count=int(match["op_count"], 16),
        elements=int(match["count"]),
        dtype=_DTYPES.get(int(match["dtype"]), f"type {match['dtype']}"),
        # Any other number is the handle of an op that the job created.
        op=_OPS.get(int(match["op"]), "premul_sum"),
        root=int(match["root"]),
        communicator=match["communicator"],
        ranks=int(match["ranks"]),
        rank=int(match["rank"]) if match["rank"] else None,
        has_bias=match["bias"] not in (None, "(nil)", "0x0"),
    )
