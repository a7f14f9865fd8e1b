"""Our binding against RCCL's declarations, as AMD publishes them in the package `rocm-bindings-systems`.

$COLLECTIVE_TRUTH_RCCL_PXD names that package's rocm/bindings/cyrccl.pxd. The file gives the order of each enum but
not its values, and lacks the header's macros; test_headers.py checks those wherever RCCL is installed.
"""

import ctypes
import os
import re
from pathlib import Path

import pytest
from test_headers import SPELLINGS, declared, ours

from collective_truth.backends import c_api

API = c_api.NCCL_API
ALIASES = ("ncclChar", "ncclInt", "ncclHalf", "ncclFloat", "ncclDouble")
"""Each has the value of the member before it."""
PARAMETERS = {
    **dict.fromkeys(("AllReduce", "ReduceScatter"), "sendbuff recvbuff count datatype op comm stream"),
    **dict.fromkeys(("AllGather", "AlltoAll", "AllToAll"), "sendbuff recvbuff count datatype comm stream"),
    **dict.fromkeys(("Broadcast", "Gather", "Scatter"), "sendbuff recvbuff count datatype root comm stream"),
    "Reduce": "sendbuff recvbuff count datatype op root comm stream",
    "Send": "sendbuff count datatype peer comm stream",
    "Recv": "recvbuff count datatype peer comm stream",
    "CommInitRank": "comm nranks commId rank",
    "CommSplit": "comm color key newcomm config",
    "RedOpCreatePreMulSum": "op scalar datatype residence comm",
    "CommRegister": "comm buff size handle",
    "CommDeregister": "comm handle",
    "CommWindowRegister": "comm buff size win winFlags",
    "CommWindowDeregister": "comm win",
}
"""The order in which the route passes them. Their kinds alone would not show two pointers or two ints exchanged."""


@pytest.fixture
def declarations():
    if not os.environ.get("COLLECTIVE_TRUTH_CI") and "COLLECTIVE_TRUTH_RCCL_PXD" not in os.environ:
        pytest.skip("set COLLECTIVE_TRUTH_RCCL_PXD to cyrccl.pxd, from the package rocm-bindings-systems")
    return re.sub(r"(?m)^\s*#.*\n", "", Path(os.environ["COLLECTIVE_TRUTH_RCCL_PXD"]).read_text())


def parameters_of(declarations, name):
    (listed,) = re.findall(rf"(?m)^cdef [^(\n]*\bnccl{name}\(([^)]*)\)", declarations)
    return list(filter(None, listed.split(",")))


def test_enums(declarations):
    def assert_begins_with(enum, names):
        (body,) = re.findall(rf"ctypedef enum {enum}:\n((?: {{8}}\w+\n)+)", declarations)
        members = [member for member in body.split() if member not in ALIASES]
        expected = ["nccl" + SPELLINGS.get(name, [name[0].upper() + name[1:]])[0] for name in names]
        assert members[: len(expected)] == expected

    assert_begins_with("ncclDataType_t", API.types)
    assert_begins_with("ncclResult_t", API.results)
    ops = {number: name for name, number in c_api.OPS.items()}
    assert_begins_with("ncclRedOp_t", [ops[number] for number in range(len(ops))])
    residences = {c_api.SCALAR_ON_DEVICE: "ScalarDevice", c_api.SCALAR_ON_HOST: "ScalarHostImmediate"}
    assert_begins_with("ncclScalarResidence_t", [residences[0], residences[1]])


def test_the_unique_id(declarations):
    (size,) = re.findall(r"struct ncclUniqueId:\s+char internal\[(\d+)\]", declarations)
    assert int(size) == ctypes.sizeof(API.unique_id)


def test_every_function_that_we_call(declarations):
    for name, arguments in {**API.signatures, "AllToAll": API.signatures["AlltoAll"]}.items():
        assert list(map(declared, parameters_of(declarations, name))) == list(map(ours, arguments)), name
    for name, order in PARAMETERS.items():
        names = [re.sub("(send|recv)count", "count", each.split()[-1]) for each in parameters_of(declarations, name)]
        assert names == order.split(), name
