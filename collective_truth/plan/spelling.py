"""Names, counts and variables as people type them, in flags, plans and Python alike.

Each gets its one right reading, or a refusal that says what to write.
"""

import re
from collections.abc import Iterable

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.cases import MAX_COUNT
from collective_truth.plan.collectives import CALLED_BY, COLLECTIVE_NAMES, FORMS, function_name
from collective_truth.plan.dtypes import DTYPE_ALIASES, DTYPES

SWITCH_WORDS = {"true": "1", "yes": "1", "on": "1", "false": "0", "no": "0", "off": "0"}

# The harness sets these for each trial; an arm that changed one would break the trial or lose its log.
_RESERVED = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(NCCL|FLAGCX)_DEBUG_FILE")
# These libraries read switches as numbers, and would take `true` for 0.
_NUMERIC_SWITCHES = ("NCCL_", "RCCL_", "FLAGCX_", "HSA_", "TORCH_NCCL_", "TORCH_GLOO_")
_NOT_SWITCHES = re.compile(
    r"(NCCL|RCCL|FLAGCX|HSA)_(DEBUG|ALGO|PROTO|NET|HOSTID|COMM_ID|LAUNCH_MODE|OVERRIDE_GFX_VERSION"
    r"|\w*(SUBSYS|LEVEL|PLUGIN|IFNAME|FAMILY|HCA|_FILE|_PATH|_DIR))"
)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}


def texts(given: object) -> tuple[str, ...]:
    """From the Python interface, where a lone string, path, number or dtype is a list of one."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(str, given))
    return () if given is None else (str(given),)


def names_in(given: object) -> list[str]:
    """In lower case. No name has a comma or a plus, so those can only separate names."""
    return [name.strip().lower() for text in texts(given) for name in re.split("[,+]", text)]


def dtype_names(given: object) -> tuple[str, ...]:
    names = (name.removeprefix("torch.") for name in names_in(given))
    return tuple(require_known("dtype", DTYPE_ALIASES.get(name, name), DTYPES) for name in names)


def collective_names(given: object) -> tuple[str, ...]:
    """Collectives, or forms of them. A torch function stands for the forms that call it."""
    known = dict.fromkeys((*COLLECTIVE_NAMES, *FORMS))
    typed = (name.removeprefix("torch.distributed.").removeprefix("dist.") for name in names_in(given))
    names = (
        form for name in typed for form in ([name] if name in known else CALLED_BY.get(function_name(name), [name]))
    )
    return tuple(require_known("collective", name, known) for name in names)


def parse_count(text: str) -> int:
    match = re.fullmatch(r"([0-9](?:_?[0-9]){0,19}) ?(?:([kmg])(i?))?(b?)", text.strip().lower())
    if not match:
        raise UsageError(
            f"a count must be from 0 to {MAX_COUNT}: one whole number with no commas, such as 4096 or 4Ki, not {text!r}"
        )
    digits, prefix, binary, in_bytes = match.groups("")
    number, power = int(digits), _POWERS[prefix]
    count: int = number * 1024**power
    if in_bytes:
        raise UsageError(f"a count is in elements, and {text!r} is in bytes. Write it as in 4096 or 4Ki")
    if prefix and not binary:
        raise UsageError(
            f"the count {text!r} could be decimal or binary. "
            f"Write {number * 1000**power}, or {number}{prefix.upper()}i for {count}"
        )
    if count > MAX_COUNT:
        raise UsageError(f"a count must be from 0 to {MAX_COUNT}, not {text}")
    return count


def parse_counts(given: object) -> tuple[int, ...]:
    return tuple(map(parse_count, texts(given)))


def require_straight_quotes(text: str) -> str:
    """Neither YAML nor a shell reads a word processor's quotes as quotes: they would become part of the value."""
    if re.search(r"(^|[=:]\s*)[\u2018-\u201f\u00ab\u00bb]", text):
        raise UsageError(f"{text} has curly quotes. Write straight ones: \" or '")
    return text


def check_variable(name: str, value: str, quoted: bool = False) -> str:
    """The value to set: as typed, but for a switch written in words."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
        raise UsageError(f"{name!r} is not a valid environment variable")
    if _RESERVED.fullmatch(name):
        raise UsageError(f"{name} is set by the harness for each trial, so an arm cannot set it")
    if re.search(r"[\xa0\u200b\u202f\ufeff]", value):
        raise UsageError(f"the value of {name}, {value!r}, has a non-breaking or invisible space. Type it again")
    number = SWITCH_WORDS.get(value.lower())
    if number is None or not name.startswith(_NUMERIC_SWITCHES):
        return require_straight_quotes(value)
    if _NOT_SWITCHES.fullmatch(name):
        if quoted:
            return value
        example = ", such as WARN or INFO" if name.endswith("_DEBUG") else ""
        raise UsageError(f"{name} is not a switch, so it cannot be {value!r}. It takes a name or a level{example}")
    if quoted:
        raise UsageError(f'{name} takes a number, and "{value}" in quotes is text. Write {number}, or drop the quotes')
    return number
