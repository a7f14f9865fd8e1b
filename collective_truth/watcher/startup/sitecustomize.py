"""Every Python of a watched job runs this first. It does nothing more until torch.distributed is imported."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start(c10d: ModuleType) -> None:
    try:
        if "collective_truth" not in sys.modules:
            # By its path alone: this Python may not have it, and must not be given the packages beside it.
            package = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
            _load(importlib.util.spec_from_file_location("collective_truth", package))
        importlib.import_module("collective_truth.watcher.inside").start_for_command(c10d)
    except Exception as error:
        sys.stderr.write(f"collective-truth: watching could not begin: {error!r}. The job goes on, unwatched.\n")


class _AfterImport:
    def find_spec(self, name: str, *place: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch.distributed.distributed_c10d":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _start(module)

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _AfterImport())
# This file hides any other of its name, such as a distribution's.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_load(importlib.machinery.PathFinder.find_spec("sitecustomize"))
