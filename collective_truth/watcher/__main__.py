"""The watcher that `collective_truth.watch()` starts. It ends after its parent, rank 0, or when that tells it to."""

import os
import sys

sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]

import json  # noqa: E402
import signal  # noqa: E402


def main(out: str | None, settings: list[int], script: str) -> None:
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # before NumPy starts its threads

    from pathlib import Path
    from time import sleep

    from collective_truth.evidence.folder import default_folder
    from collective_truth.records.watch import Watch
    from collective_truth.report.formats import BRIEF, FORMATS
    from collective_truth.watcher.command import program_of, take_more_files
    from collective_truth.watcher.server import TICK, Server
    from collective_truth.watcher.wire import as_json

    folder = Path(out) if out else default_folder("watch")
    server = Server(folder, Watch(program_of([script]), *settings[1:]))
    take_more_files()
    print(as_json(server.settings).decode(), flush=True)
    while os.getppid() == parent and not signal.sigtimedwait([signal.SIGTERM], 0 if server.turn() else TICK):
        pass
    print(FORMATS[BRIEF]([server.conclude(None, lambda: bool(sleep(TICK)))]), file=sys.stderr)  # type: ignore[func-returns-value]


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
