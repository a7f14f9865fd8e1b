"""The shape of each record, so that analysis can rely on what it reads. Further fields are allowed."""

from typing import Any

_SPANS = [(int, int)]
_TEXTS = {str: str}
_NONE = type(None)
_NUMBER = frozenset({int, float})
_MAYBE_TEXT = frozenset({str, _NONE})
_MAYBE_NUMBER = _NUMBER | {_NONE}

_PART = {
    "role": str,
    "slot": int,
    "source": frozenset({int, _NONE}),
    "elements": int,
    "wrong": int,
    "ranges": _SPANS,
    "samples": [{"index": int, "got": str, "expected": str}],
    "kinds": [str],
}

# A key that ends in "?" may be absent.
RECORDS: dict[str, Any] = {
    # In each rank's file.
    "opened": {"run": str, "rank": int, "session": int, "variables": _TEXTS},
    "start": {"launch": str, "role": str, "arm": str, "trial": int, "attempt": int, "members": _SPANS, "cases?": [str]},
    "finding": {
        "launch": str,
        "case": str,
        "kinds": [str],
        "summary": str,
        "wrong?": int,
        "sources?": [int],
        "parts?": [_PART],
    },
    "fired": {"launch": str, "fault": str, "case": str},
    "digest": {"launch": str, "case": str, "digest": str},
    "software": {
        "launch": str,
        "libraries?": {str: _MAYBE_TEXT},
        "overrides?": _TEXTS,
        "idle_overrides?": _TEXTS,
        "flaggems?": str,
        "kernel_distrust?": str,
        "library?": str,
        "channels?": int,
        # Of an upstream script's process.
        "mapped?": [str],
        "started?": bool,
        "exit?": int,
    },
    "verdict": {"launch": str, "sent": int, "total": int, "nonces_agree": bool},
    "end": {
        "launch": str,
        "outcome": str,
        "pass": _SPANS,
        "wrong?": _SPANS,
        "unsupported?": {str: _SPANS},
        "skipped?": {str: _SPANS},
        "bytes": int,
        "seconds": _NUMBER,
        "logs": {str: int},
        "phase?": str,
        "case?": str,
        "message?": str,
        "stack?": str,
        "raised?": bool,
    },
    # In the journal.
    "session": {
        "session": int,
        "time": str,
        "shared_device": bool,
        "nodes": [{"name": str, "ranks": [int], "devices": [int], "fingerprint": _TEXTS}],
    },
    "gave-up": {"arm": str, "trial": int, "collective": str},
    "cut": {"arm": str, "reason": str},
    "stopped": {"reason": str, "lost": [int]},
    "finished": {"time": str, "seconds": _NUMBER, "trials": {str: int}},
}

SCRIPT = {
    "name": str,
    "size": int,
    "md5": str,
    "sha256": str,
    "sees": str,
    "pass_pattern": str,
    "fail_pattern": str,
    "origin?": _MAYBE_TEXT,
}

HEADER = {
    "format": int,
    "run": str,
    "version": str,
    "started": str,
    "script?": SCRIPT,
    "origin?": {"folder": int, "files": {str: _MAYBE_TEXT}, "exported": [str]},
    "plan": {
        "name": str,
        "backend": str,
        "device": str,
        "nproc": int,
        "cold": str,
        "seed": int,
        "cases": [str],
        "suite": _MAYBE_TEXT,
        "timeout": _NUMBER,
        "imports": [str],
        "duration": _MAYBE_NUMBER,
        "locate": bool,
        "required": [str],
        "rotate": bool,
        "first_call?": int,
        "start_timeout?": _MAYBE_NUMBER,
        "arms": [
            {
                "name": str,
                "repeats": int,
                "env": _TEXTS,
                "init": str,
                "debug_log": bool,
                "device_order": str,
                "unsafe": bool,
                "inject": [str],
                "first_trial": int,
                "case_timeout": _MAYBE_NUMBER,
            }
        ],
    },
}


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, a set of types, [item], (item, item), {str: item} or {"field": item}."""
    kind = type(shape)
    if kind is type:
        return type(value) is shape
    if kind is frozenset:
        return type(value) in shape
    if kind is list:
        return type(value) is list and all(fits(item, shape[0]) for item in value)
    if kind is tuple:
        return type(value) is list and tuple(map(type, value)) == shape
    if type(value) is not dict:
        return False
    if str in shape:
        return all(fits(item, shape[str]) for item in value.values())
    for key, item in shape.items():
        name = key.removesuffix("?")
        if not (fits(value[name], item) if name in value else name != key):
            return False
    return True
