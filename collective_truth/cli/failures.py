"""Exit codes for everything but a verdict. Exit 1 means corrupt, so no accident may produce it."""

import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from collective_truth.errors import Interrupted, UsageError
from collective_truth.report.document import printable


def exit_code_of(work: Callable[[], int]) -> int:
    try:
        return work()
    except typer.Exit as leaving:
        return int(leaving.exit_code)
    except UsageError as error:
        return _complain(f"error: {error}", 2)
    except (Interrupted, KeyboardInterrupt, OSError) as error:
        return _complain(f"inconclusive: {str(error) or 'interrupted'}", 3)
    except Exception:
        return _complain(f"{traceback.format_exc()}inconclusive: this is a bug in collective-truth", 3)


def guarded(command: Callable[..., Any]) -> Callable[..., None]:
    @wraps(command)
    def call(**arguments: Any) -> None:
        raise typer.Exit(exit_code_of(lambda: command(**arguments) or 0))

    return call


def _complain(message: str, code: int) -> int:
    print(printable(message, keep="\n"), file=sys.stderr)
    return code
