"""A fingerprint as `env` prints it, and reading either of its forms back."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.evidence import schema

_MAX_BYTES = 1 << 20
_LINE = re.compile(r"(backend|flaggems|[a-z]+\.\S+)(?:\s+(.*))?")
_ALWAYS_THERE = "os.kernel"


def env_text(fingerprint: Mapping[str, str]) -> str:
    width = max(map(len, fingerprint))
    return "\n".join(f"{key:<{width}}  {_quoted(value)}" for key, value in fingerprint.items())


def _quoted(value: str) -> str:
    """As a JSON string, if a plain line would not give it back."""
    plain = value and value.isprintable() and value == value.strip() and not value.startswith('"')
    return value if plain else json.dumps(value)


def read_saved_env(path: Path) -> dict[str, str]:
    """Lines around the text form, such as a prompt or a code fence, do no harm."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        text = content.decode("utf-8-sig").strip()
        saved = json.loads(text) if text.startswith("{") else _from_text(text)
        if len(content) <= _MAX_BYTES and schema.fits(saved, {str: str}) and _ALWAYS_THERE in saved:
            return dict(saved)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        pass
    raise UsageError(f"{path} is not a run folder, a bundle, or the output of `collective-truth env`")


def _from_text(text: str) -> dict[str, str]:
    lines = (line.groups("") for line in map(_LINE.fullmatch, map(str.strip, text.split("\n"))) if line)
    return {key: json.loads(value) if value.startswith('"') else value for key, value in lines}
