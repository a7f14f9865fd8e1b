"""One row for each library: how it starts, its knobs, its refusals and how its log reads. Never imports torch."""

import re
from dataclasses import replace

from collective_truth.backends.base import Backend
from collective_truth.backends.flagcx import FLAGCX
from collective_truth.backends.gloo import GLOO
from collective_truth.backends.log_text import plain_text, printable, split_last_error
from collective_truth.backends.nccl import NCCL, RCCL

HCCL = Backend(
    name="hccl",
    title="HCCL",
    torch_backend="hccl",
    device="npu",
    imports=("torch_npu",),
    prefixes=("HCCL_", "ASCEND_"),
    libraries=r"libhccl\.so",
    caveat="This backend's row has not yet been run on Ascend hardware by this project.",
)

ECCL = Backend(
    name="eccl",
    title="ECCL",
    torch_backend="eccl",
    device="gcu",
    imports=("torch_gcu",),
    prefixes=("ECCL_", "TOPS_", "ENFLAME_"),
    libraries=r"libeccl\.so",
    caveat="This backend's row has not yet been run on Enflame hardware by this project.",
)

BACKENDS = {backend.name: backend for backend in (GLOO, NCCL, RCCL, FLAGCX, HCCL, ECCL)}


def backend_for(name: str, device: str | None = None) -> Backend:
    """The row for `name`. Any other name is a third party's, and goes to torch as it is."""
    row = BACKENDS.get(name) or Backend(name=name, title=name, torch_backend=name, device=None)
    return replace(row, device=device) if device else row


_RESULT_CODE = re.compile(r"^(?:nccl|flagcx)[A-Z]\w+: .*", re.MULTILINE)
_BOILERPLATE = re.compile(r"\[\S+:\d+\] | This is typically caused by .*| \(run with NCCL_DEBUG=[^)]*\)")
# The most telling first.
_CAUSES = (
    re.compile(r"(P[Cc][Ii][Ee] atomics not enabled.*)"),
    re.compile(r"(Memory access fault by GPU.*)"),
    re.compile(r"\[FATAL ERROR\]: (.*)"),
    re.compile(r"(Aborting process on rank .*)"),
)
_WARNING = re.compile(r"(?:NCCL|FLAGCX) WARN (.*)")
# What healthy runs say too. FlagCX's last error is a constant.
_HARMLESS = re.compile(
    r'Missing "|NUMA auto balancing|set by environment is ignored|cuMem support requires|Host comm is required'
    r"|Undefined: flagcxComm|rma_socket requires GDRCopy|lib wrapper not initialized"
)
# How HIP says that it will not launch RCCL's kernels there (ROCm issue 6520).
_NO_ATOMICS = "the operation cannot be performed in the present state"


def failure_reason(message: str, logged: str) -> str:
    """What failed, and on a second line why, where `message` or what the process logged and printed tells."""
    message, logged = plain_text(message), plain_text(logged)
    own, last_error = split_last_error(message)
    code = _RESULT_CODE.search(own)
    what = _BOILERPLATE.sub("", code[0] if code else own.strip().partition("\n")[0]).strip()
    causes = [cause for pattern in _CAUSES for cause in pattern.findall(f"{message}\n{logged}")]
    warnings = [*last_error.splitlines(), *reversed(_WARNING.findall(logged))]
    why = next((line.strip() for line in (*causes, *warnings) if _explains(line) and line.strip() not in what), "")
    if _NO_ATOMICS in why:
        why += ", which usually means that a GPU's slot lacks PCIe atomics"
    return "\n".join(printable(line[:300]) for line in (what, why) if line)


def _explains(line: str) -> bool:
    """A refusal was an earlier call's, or this one would not count as a failure."""
    return not (_HARMLESS.search(line) or NCCL.is_refusal(line) or FLAGCX.is_refusal(line))
