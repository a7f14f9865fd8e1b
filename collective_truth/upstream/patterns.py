"""Searching a script's output with patterns that may come from a stranger's bundle."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence

from collective_truth.errors import UsageError

_CPU_SECONDS = 2.0
_CHARACTERS_PER_SECOND = 5_000_000
_LONGEST_LINE = 200

# Python quotes source lines under warnings and traceback frames. Those hold a script's words, but are not its claim.
_RANK = r"(?:\[rank[0-9]+\]: )?"
_FRAME = rf'{_RANK}  File ".*\n(?:{_RANK}    .*\n)+'
_WARNING = r"(?=.*:[0-9]+: \w{0,60}Warning: )(.*\n)  .*\n"
_QUOTED_SOURCE = re.compile(f"(?m)^(?:{_FRAME}|{_WARNING})")

# `re` has no time limit, so the search runs in a process that the kernel ends.
_SEARCH = """
import json, re, signal, sys
pattern, texts, seconds = json.load(sys.stdin)
signal.setitimer(signal.ITIMER_PROF, seconds)
search = re.compile(pattern, re.MULTILINE).search
json.dump([match and match.span() for match in map(search, texts)], sys.stdout)
"""


def check_pattern(pattern: str) -> None:
    try:
        matches_nothing = re.search(pattern, "")
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    if matches_nothing:
        raise UsageError(f"the pattern {pattern!r} matches even when a script prints nothing")


def matching_lines(pattern: str, outputs: Sequence[str]) -> dict[str, str] | None:
    """Each output that matches -> the line of its first match. None if the pattern is broken or too slow."""
    said = {output: _QUOTED_SOURCE.sub(r"\1", output) for output in outputs}
    seconds = _CPU_SECONDS + sum(map(len, said.values())) / _CHARACTERS_PER_SECOND
    question = json.dumps([pattern, list(said.values()), seconds])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", _SEARCH], input=question, capture_output=True, text=True)
    if done.returncode:
        return None
    spans = zip(said.items(), json.loads(done.stdout), strict=True)
    return {output: _line_at(text, span[0]) for (output, text), span in spans if span and span[0] < len(text)}


def _line_at(text: str, position: int) -> str:
    start = max(text.rfind("\n", 0, position) + 1, position - _LONGEST_LINE // 2)
    return text[start : start + _LONGEST_LINE].strip().partition("\n")[0]
