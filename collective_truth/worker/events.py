"""What a trial process tells its supervisor: lines in a file, unbuffered, so that a crash loses none."""

import json
import os
from pathlib import Path
from typing import Any


class Events:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def _write(self, line: bytes) -> None:
        if os.write(self._descriptor, line) != len(line):
            raise OSError("the scratch folder is full")

    def emit(self, kind: str, **fields: Any) -> None:
        self._write(json.dumps({"type": kind, **fields}).encode() + b"\n")

    # These two run for every case, so they skip the JSON encoder.

    def begin(self, position: int) -> None:
        self._write(b'{"type":"begin","at":%d}\n' % position)

    def done(self, word: str, nbytes: int, detail: str | None) -> None:
        if detail is None:
            self._write(b'{"type":"done","word":"%s","bytes":%d}\n' % (word.encode(), nbytes))
        else:
            self.emit("done", word=word, bytes=nbytes, detail=detail)
