"""Exit codes for everything but a verdict. Exit 1 means corrupt, so no accident may produce it.

This must load even where a dependency does not.
"""

import io
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from collective_truth.errors import Interrupted, UsageError
from collective_truth.report.document import printable

_STDOUT, _STDERR = 1, 2
_write_errors: dict[int, OSError] = {}


class Finished(SystemExit):
    """A command's own exit code, as distinct from one that a library exits with."""

    code: int


class _Outlet(io.FileIO):
    """A write that fails is noted and not raised, so that it can neither end a run nor replace its verdict."""

    def write(self, data: Any) -> int:
        try:
            return os.write(self.fileno(), data)
        except OSError as error:
            _write_errors[self.fileno()] = error
            return len(data)


def protect_output() -> None:
    sys.stdout, sys.stderr = _protected(_STDOUT, sys.stdout), _protected(_STDERR, sys.stderr)


def _protected(descriptor: int, stream: Any) -> io.TextIOWrapper:
    if stream is None:
        # It was closed from the start. Writes must still fail, and no file of ours may take its number.
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    outlet = io.BufferedWriter(_Outlet(descriptor, "w", closefd=False))
    return io.TextIOWrapper(outlet, stream and stream.encoding, "backslashreplace", line_buffering=True)


def exit_code_of(work: Callable[[], int]) -> int:
    try:
        code = work()
        sys.stdout.flush()
    except UsageError as error:
        return _complain(f"error: {error}", 2)
    except (Interrupted, KeyboardInterrupt, OSError) as error:
        return _complain(f"inconclusive: {str(error) or 'interrupted'}", 3)
    except ImportError as error:
        return _complain(f"{traceback.format_exc()}inconclusive: a package is missing or broken: {error}", 3)
    except BaseException:  # a library's own sys.exit(1) too
        return _complain(f"{traceback.format_exc()}inconclusive: this is a bug in collective-truth", 3)
    lost = _write_errors.pop(_STDOUT, None)
    # A reader that closed the pipe has all that it wanted.
    if lost and not isinstance(lost, BrokenPipeError):
        return _complain(f"error: the output could not be written: {lost.strerror}", code or 3)
    return code


def guarded(command: Callable[..., Any]) -> Callable[..., None]:
    import typer

    def work(arguments: dict[str, Any]) -> int:
        try:
            return command(**arguments) or 0
        except typer.Exit as leaving:
            return int(leaving.exit_code)

    @wraps(command)
    def call(**arguments: Any) -> None:
        raise Finished(exit_code_of(partial(work, arguments)))

    return call


def _complain(message: str, code: int) -> int:
    print(printable(message, keep="\n"), file=sys.stderr)
    return code
