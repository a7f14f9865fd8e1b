"""Scripts kept byte for byte, each beside its pin, in a folder that git ignores; and the pins that we ship."""

import json
import re
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from collective_truth.analysis.script import check_pattern, mismatch
from collective_truth.errors import UsageError
from collective_truth.evidence.folder import COPY
from collective_truth.records.run import Pin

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

STORE = Path(".collective-truth")
MAX_BYTES = 1 << 20
_SCRIPTS = STORE / "upstream"
_PIN = "pin.json"
_FETCH_SECONDS = 30


@dataclass(frozen=True)
class Script:
    pin: Pin
    content: bytes


def identify(name: str, content: bytes, md5: str | None = None, **stated: str | None) -> Script:
    """Bytes that a shipped pin knows get its description, whatever their name. `stated` fields replace a pin's."""
    if not 0 < len(content) <= MAX_BYTES:
        raise UsageError(f"a script must hold from 1 to {MAX_BYTES:,} bytes")
    if md5 is not None and (how := mismatch(content, md5.lower())):
        raise UsageError(f"the script does not match --md5: {how}")
    pin = Pin.of(name, content)
    pin = next((replace(known, name=name) for known in PINS.values() if known.sha256 == pin.sha256), pin)
    changes: dict[str, Any] = {field: value for field, value in stated.items() if value is not None}
    return _verified(Script(replace(pin, **changes), content), "the script")


def keep(script: Script, overwrite: bool = False) -> None:
    folder = _folder(script.pin.name)
    if not overwrite and (folder / COPY).exists() and (folder / COPY).read_bytes() != script.content:
        raise UsageError(f"other bytes are already kept as {script.pin.name}. Choose another name, or add --replace")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (STORE / ".gitignore").write_text("*\n")
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            for name, content in ((COPY, script.content), (_PIN, json.dumps(asdict(script.pin), indent=1).encode())):
                Path(drafts, name).write_bytes(content)
                Path(drafts, name).replace(folder / name)
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from None


def kept(name: str) -> Script:
    """Checked against its hashes every time."""
    folder = _folder(name)
    if name not in names():
        how = f"upstream fetch {name}" if name in PINS else f"upstream add FILE --name {name}"
        raise UsageError(
            f"no script {name!r} is kept in this folder (kept: {', '.join(names()) or 'none'}). "
            f"Run: collective-truth {how}"
        )
    try:
        pin = msgspec.json.decode((folder / _PIN).read_bytes(), type=Pin)
        script = Script(replace(pin, name=name), read_script(folder / COPY))
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise UsageError(f"cannot read {folder}: {error}") from None
    return _verified(script, str(folder / COPY))


def names() -> list[str]:
    return sorted(path.parent.name for path in _SCRIPTS.glob(f"*/{_PIN}"))


def read_script(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def download(url: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import urlopen

    if not url.startswith(("http://", "https://")):
        raise UsageError(f"{url} is not an http or https address. For a local file, use upstream add")
    try:
        with urlopen(url, timeout=_FETCH_SECONDS) as response:
            return response.read(MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise UsageError(f"cannot download {url}: {error}. Copy the file here, and use upstream add") from None


def _folder(name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
        raise UsageError(f"a script's name needs 1 to 100 letters, digits, '.', '_' or '-', not {name[:100]!r}")
    return _SCRIPTS / name


def _verified(script: Script, called: str) -> Script:
    for pin in (PINS.get(script.pin.name, script.pin), script.pin):
        if how := mismatch(script.content, pin.md5, pin.sha256):
            raise UsageError(f"{called} does not match the pin {pin.name}: {how}")
    check_pattern(script.pin.pass_pattern)
    check_pattern(script.pin.fail_pattern)
    return script
