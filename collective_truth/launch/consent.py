"""A stranger's run may name things that run code here. They are used only with consent."""

import re
import sys
from collections.abc import Iterator

from collective_truth.errors import UsageError
from collective_truth.evidence.inherited import LIBRARY_PREFIXES
from collective_truth.evidence.withheld import is_withheld
from collective_truth.plan.model import Plan
from collective_truth.report.document import printable

_NAMES_CODE = re.compile(
    r"^(LD_|DYLD_|PYTHON|HOME$|CC$|CXX$)|PATH|PLUGIN|PRELOAD|LIB|FILE|DIR|DUMP|CONF|TOOL|INJECT|COMM_ID"
)


def _is_harmless(name: str, value: str) -> bool:
    """Only a number, or a plain word for a library, is known not to name a file or a host."""
    plain = r"[\w,^=+-]*" if name.startswith(LIBRARY_PREFIXES) else r"[0-9,-]*"
    return bool(re.fullmatch(r"[A-Za-z_]\w*", name) and re.fullmatch(plain, value)) and not _NAMES_CODE.search(
        name.upper()
    )


def risks(plan: Plan) -> Iterator[str]:
    yield from (f"import {module}" for module in plan.imports)
    variables = dict.fromkeys(pair for arm in plan.arms for pair in arm.env.items())
    # A withheld value comes from this user's own environment.
    yield from (f"{k}={v}" for k, v in variables if not _is_harmless(k, v) and not is_withheld(v))


def require_consent(plan: Plan, trusted: bool) -> None:
    listing = "".join(f"\n  {printable(risk)}" for risk in risks(plan))
    if not listing:
        return
    warning = f"this run names things that can run code on your machine:{listing}\n"
    if not trusted and not sys.stdin.isatty():
        raise UsageError(f"{warning}If you trust them, add --trust")
    print(warning + ("" if trusted else "Use them? [y/N] "), end="", file=sys.stderr, flush=True)
    if not trusted and sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was run")
