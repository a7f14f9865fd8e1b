"""A debug log as people paste it. Our own trials' logs are whole; here, a line's absence means nothing."""

import re
from dataclasses import replace

from collective_truth.backends.base import Observed
from collective_truth.backends.flagcx import read_flagcx_log
from collective_truth.backends.nccl_log import read_nccl_log

_LEVEL = "(?:INFO|WARN|TRACE|CALL) "
_FLAGCX_LINE, _NCCL_LINE = re.compile(f"FLAGCX {_LEVEL}"), re.compile(f"NCCL {_LEVEL}")
_FLAGCX_BEGINS = "FLAGCX INFO Bootstrap : Using "

_RCCL_SIGN = re.compile(
    r'librccl|rccl-tests(?::| version)|"busBw"|numCycle,|nThreads: \d{1,6} nGpus: |HIP failure|Test HIP '
    r'|"device_info"\s{0,8}:\s{0,8}"AMD|\] AMD (?:Instinct|Radeon)'
)
# RCCL looks for libnccl's plugins too, and prints cudaDev and nvmlDev.
_NCCL_SIGN = re.compile(
    r'NCCL version [\d.]{5,11}\+cuda|cudaDriverVersion|NCCL git version|libnccl\.so|nccl-tests version|"nccl_version"'
    r"|NVLS multicast support is"
)
# vLLM and SGLang give the version of the library that they loaded, and so does torch's process group.
_VERSION = re.compile(r"(?:is using nccl==|NCCL version: )(\d{1,3}\.\d{1,3}\.\d{1,3})")
_VERSION_CODE = re.compile(r'(?:ccl-library=|"nccl_version"\s{0,8}:\s{0,8})(\d{4,6})\b')
# One line lists every channel's tree, unless it was cut short.
_TREES = re.compile(
    r"NCCL INFO Trees(?: \[(\d{1,4})\] [-\d/]{5,30}->\d{1,7}->-?\d{1,7}(?:\|[-\d/>]{9,50})?){1,512}"
    r"(?= {0,8}$| comm 0x)",
    re.MULTILINE,
)


def has_debug_lines(text: str) -> bool:
    return bool(_FLAGCX_LINE.search(text) or _NCCL_LINE.search(text))


def read_excerpt(text: str) -> Observed:
    text = text.replace("\r", "\n")
    vendor = _vendor_library(text)
    if not _FLAGCX_LINE.search(text):
        return vendor
    seen = read_flagcx_log(text)
    return replace(
        seen,
        library="FlagCX",
        channels=vendor.channels,
        inner=" ".join(filter(None, (vendor.library, vendor.version))) or None,
        # That runner is known only by the lines that it does not write.
        runners=tuple(runner for runner in seen.runners if runner != "homo" or _FLAGCX_BEGINS in text),
    )


def _vendor_library(text: str) -> Observed:
    """RCCL marks its lines "NCCL INFO" too, so those alone name neither library."""
    seen, trees = read_nccl_log(text), _TREES.search(text)
    is_rccl = seen.library == "RCCL" or (_RCCL_SIGN.search(text) and "+cuda" not in text)
    return replace(
        seen,
        library="RCCL" if is_rccl else "NCCL" if _NCCL_SIGN.search(text) else None,
        version=seen.version or _version(text),
        channels=seen.channels or (int(trees[1]) + 1 if trees else None),
    )


def _version(text: str) -> str | None:
    if stated := _VERSION.search(text):
        return stated[1]
    if not (code := _VERSION_CODE.search(text)):
        return None
    # The code gained a digit in 2.9.
    major, rest = divmod(int(code[1]), 10000 if len(code[1]) > 4 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
