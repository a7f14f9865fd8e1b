"""Our constants and signatures against the libraries' own headers.

Those of installed libraries are found. $COLLECTIVE_TRUTH_HEADERS names more, with colons between them.
"""

import ctypes
import os
import re
import sysconfig
from pathlib import Path

import pytest

from collective_truth.backends import c_api

INSTALLED = (
    f"{sysconfig.get_path('purelib')}/nvidia/nccl/include/nccl.h",
    *("/usr/include/nccl.h", "/usr/include/rccl/rccl.h", "/opt/rocm/include/rccl/rccl.h"),
)
NAMED = filter(None, os.environ.get("COLLECTIVE_TRUTH_HEADERS", "").split(":"))
HEADERS = [*filter(os.path.exists, INSTALLED), *NAMED]
SPELLINGS = {
    **{"float8_e4m3fn": ("Float8e4m3", "Fp8E4M3"), "float8_e5m2": ("Float8e5m2", "Fp8E5M2")},
    "product": ("Prod",),
}

pytestmark = pytest.mark.parametrize("path", HEADERS)


def read(path):
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", Path(path).read_text())
    return text, c_api.FLAGCX_API if "flagcxAllReduce" in text else c_api.NCCL_API


def test_constants(path):
    text, api = read(path)
    values = {name: int(value, 0) for name, value in re.findall(r"(\w+)(?: *=\s*| +)(-?(?:0x)?\d+)\s*[,}\n]", text)}

    def value(name):
        known = (api.prefix + word for word in SPELLINGS.get(name, [name[0].upper() + name[1:]]))
        return next((values[word] for word in known if word in values), None)

    for number, name in enumerate(api.types):
        assert value(name) == number or (name.startswith("float8") and value(name) is None), name
    assert {name: value(name) for name in c_api.OPS} == c_api.OPS
    assert [value(name) for name in api.results] == list(range(len(api.results)))
    upper = api.prefix.upper()
    assert values[f"{upper}_UNIQUE_ID_BYTES"] == ctypes.sizeof(api.unique_id)
    if "CommWindowRegister" in text:
        assert values[f"{upper}_WIN_COLL_SYMMETRIC"] == c_api.WINDOW_SYMMETRIC
    if api is c_api.NCCL_API:
        assert (value("ScalarDevice"), value("ScalarHostImmediate")) == (c_api.SCALAR_ON_DEVICE, c_api.SCALAR_ON_HOST)
        assert values["NCCL_SPLIT_NOCOLOR"] == c_api.NO_COLOUR
    else:
        assert (value("MemCCL"),) == api.allocator
        table = re.findall(r"\(\*(\w+)\)", text.partition("struct flagcxDeviceHandle {")[2].partition("};")[0])
        assert table.index("streamCopy") * 8 == c_api._DeviceHandle.streamCopy.offset


def declared(parameter):
    if re.search(r"\*|(Comm|Stream|Window|UniqueId|Handle)_t", parameter):
        return "pointer"
    return "size" if "size_t" in parameter else "id" if "UniqueId" in parameter else "int"


def ours(kind):
    return {ctypes.c_size_t: "size", ctypes.c_int: "int", c_api.NCCL_API.unique_id: "id"}.get(kind, "pointer")


def test_signatures(path):
    text, api = read(path)
    found = set()
    for name, arguments in api.signatures.items():
        for listed in re.findall(rf"(?i)(?:Result_t|\*)\s*{api.prefix}{name}\(([^)]*)\)", text):
            parameters = [each for each in listed.split(",") if each.strip() not in ("", "void")]
            assert list(map(declared, parameters)) == list(map(ours, arguments)), name
            # Of two ints side by side, the kinds alone would not show a swap.
            roles = re.findall(r"\b(datatype|op|root|peer|color|key|residence)\b", listed)
            assert " ".join(roles) in ("", "color key", "op datatype residence") or roles[0] == "datatype", name
            assert roles[-2:] != ["root", "op"], name
            found.add(name)
    assert found >= {*api.essential, "Reduce", "Broadcast", "AllGather", "ReduceScatter", "Send", "Recv"}
