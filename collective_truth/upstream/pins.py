"""Known scripts, one row each. They are other people's code, so only their hashes are here."""

import hashlib
from dataclasses import dataclass

COPY = "script.py"
"""What a script is called in the store and in a run folder."""


@dataclass(frozen=True)
class Pin:
    """A script's identity, and how to read what it prints."""

    name: str
    size: int
    md5: str
    sha256: str
    sees: str = "not stated"
    """Whose results can change what it prints."""
    pass_pattern: str = r"(?<!NOT )ALL CORRECT"
    fail_pattern: str = r"[1-9][0-9]* FAILING CASES"
    origin: str | None = None
    url: str | None = None

    @staticmethod
    def of(name: str, content: bytes) -> "Pin":
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        return Pin(name, len(content), md5, hashlib.sha256(content).hexdigest())


_ROWS = (
    Pin(
        name="rccl-6565",
        size=2024,
        md5="bffbc297cad9f1956c8bb2b7e8a4bb0f",
        sha256="1ddcf7a16c7ca0bf7cd8637e976a3d96ed22ab53b73c628b0c93371f8d0ed2ee",
        sees="rank 0 only",
        origin="rccl_allgather_truth.py, by the reporter of ROCm/legacy-rocm-build issue 6565",
        url="https://raw.githubusercontent.com/cadamcat/dual-radeon-vllm/2cadfbfcb471f191d582c658817f275ee6b41f0b"
        "/benchmarks/rccl-6565/rccl_allgather_truth.py",
    ),
)

PINS = {pin.name: pin for pin in _ROWS}


def mismatch(content: bytes, md5: str, sha256: str | None = None) -> str | None:
    """How `content` differs from the script with these hashes; None if it is that script."""

    def fits(candidate: bytes) -> bool:
        found = Pin.of("", candidate)
        return found.md5 == md5 and sha256 in (None, found.sha256)

    if fits(content):
        return None
    found, unix = Pin.of("", content), content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if found.md5 == md5:
        return f"its sha256 is {found.sha256}, not {sha256}"
    variants = (unix, unix + b"\n", unix.removesuffix(b"\n"), unix.replace(b"\n", b"\r\n"))
    hint = "; only the line ends differ" if any(map(fits, variants)) else ""
    return f"its md5 is {found.md5}, not {md5}{hint}"
