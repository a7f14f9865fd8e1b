"""What a run's settings referred to where it began, so that repeating it elsewhere never changes them in silence."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from collective_truth.errors import UsageError
from collective_truth.machine.host import library_hash
from collective_truth.plan.model import Plan
from collective_truth.plan.privacy import Portable, is_recordable, is_withheld
from collective_truth.records.run import Origin

_IMPORT, _LIBRARY = "--import", "--library"
_NAMES_AN_INPUT = re.compile(rf"{_IMPORT}|{_LIBRARY}|CONF_FILE|PRELOAD|PLUGIN|_LIBS?$|(TOPO|GRAPH)_FILE")
"""Other files may be written to, so only that they exist is recorded."""


def _settings(plan: Plan) -> Iterator[tuple[str, str]]:
    yield from dict.fromkeys(pair for arm in plan.arms for pair in arm.env.items())
    yield from dict.fromkeys((_LIBRARY, arm.library) for arm in plan.arms if arm.library)
    yield from ((_IMPORT, module) for module in plan.imports if module.endswith(".py"))
    yield from ((_IMPORT, file) for file in _files_of_modules(plan))


def _files_of_modules(plan: Plan) -> list[str]:
    """Where those that are imported by name would lie, if they came from the working folder."""
    stems = (module.replace(".", "/") for module in plan.imports if not module.endswith(".py"))
    return [stem + ending for stem in stems for ending in (".py", "/__init__.py")]


def _paths_in(name: str, value: str) -> list[str]:
    """What may be one: the whole value, and each item of a list."""
    if name == _LIBRARY:
        return [value]
    parts = dict.fromkeys(filter(None, [value, *re.split("[:, ]", value)]))
    return [part for part in parts if re.search("[./<]", part) or re.search("(FILE|PATH|DIR|CONF(IG)?)$", name)]


def origin_of(plan: Plan, inherited: Mapping[str, str]) -> Origin:
    files: dict[str, str | None] = {}
    for name, value in (*inherited.items(), *_settings(plan)):
        for path in filter(os.path.exists, _paths_in(name, value) if is_recordable(name, value) else ()):
            is_input = _NAMES_AN_INPUT.search(name) and os.path.isfile(path)
            files[path] = library_hash(os.path.abspath(path)) if is_input else files.get(path)
    exported = {name for name, value in _settings(plan) if name in os.environ and not is_recordable(name, value)}
    return Origin(os.stat(".").st_ino, files, sorted(exported))


class StoredPlan:
    """Gives a stored plan its paths and withheld values back."""

    def __init__(self, plan: Plan, recorded: Origin | None, run_folder: Path) -> None:
        self._plan, self._exported = plan, recorded.exported if recorded else ()
        named = [(name, path) for name, value in _settings(plan) for path in _paths_in(name, value)]
        modules = _files_of_modules(plan)
        if recorded:
            self._files = {path: recorded.files[path] for _, path in named if path in recorded.files}
        else:  # the first release kept no such record
            inputs = (path for name, path in named if _NAMES_AN_INPUT.search(name) and not re.search("[:, ]", path))
            files = (path for path in inputs if "/" in path or path.endswith((".py", ".conf")))
            self._files = dict.fromkeys(path for path in files if path not in modules)
        places = [*run_folder.resolve().parents, Path.cwd(), *Path.cwd().parents]
        same = (place for place in places if recorded and place.stat().st_ino == recorded.folder)
        movable = [path for path in self._files if not os.path.isabs(path) and not re.match("<(?!cwd>)", path)]
        alike = (place for place in places if movable and all(self._is_as_it_was(path, place) for path in movable))
        folder = next(same, None) or next(alike, None)
        # A module's name cannot be pointed at another folder.
        needed_here = [path for path in movable if folder is None or (path in modules and folder != Path.cwd())]
        if lost := next((path for path in needed_here if not self._is_as_it_was(path, Path.cwd())), None):
            raise UsageError(
                f"this run used {lost.removeprefix('<cwd>/')} in the folder where it was started, and that file is "
                "missing or different here. Go to that folder, or bring the file"
            )
        self.folder = folder or Path.cwd()
        self.portable = Portable(cwd=str(self.folder))
        if missing := [path for path in self._files if not self._locate(path, self.folder).exists()]:
            raise UsageError(f"this run used {self._locate(missing[0], self.folder)}, which is missing here")

    @staticmethod
    def _locate(path: str, folder: Path) -> Path:
        return folder / Portable(cwd=str(folder)).restore(path)

    def _is_as_it_was(self, path: str, folder: Path) -> bool:
        file, digest = self._locate(path, folder), self._files[path]
        return os.path.exists(file) if digest is None else os.path.isfile(file) and library_hash(str(file)) == digest

    @property
    def changed(self) -> list[Path]:
        return [self._locate(path, self.folder) for path in self._files if not self._is_as_it_was(path, self.folder)]

    def _local(self, value: str) -> str:
        if self.folder != Path.cwd():
            parts = [value] if value in self._files else re.split("([:, ])", value)
            value = "".join(str(self._locate(part, self.folder)) if part in self._files else part for part in parts)
        return self.portable.restore(value)

    def with_paths(self) -> Plan:
        arms = (
            replace(
                arm,
                env={k: self._local(v) for k, v in arm.env.items()},
                library=arm.library and self._local(arm.library),
            )
            for arm in self._plan.arms
        )
        return replace(self._plan, arms=tuple(arms), imports=tuple(map(self._local, self._plan.imports)))

    def borrowed(self, plan: Plan) -> tuple[str, ...]:
        """Variables that are exported only to stand for withheld values, and must reach no other arm."""
        return tuple(name for name in _withheld(_settings(plan)) if name not in self._exported)


def _withheld(settings: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    marks: dict[str, set[str]] = {}
    for name, value in settings:
        if is_withheld(value):
            marks.setdefault(name, set()).add(value)
    return marks


def with_values_from_environment(plan: Plan, otherwise: str) -> Plan:
    """`otherwise` is what to do where one exported value cannot serve every arm."""
    marks = _withheld(_settings(plan))
    if several := [name for name, values in marks.items() if len(values) > 1]:
        raise UsageError(f"the arms gave {several[0]} different values, which were not recorded. {otherwise}")
    if needed := [name for name in marks if name not in os.environ]:
        raise UsageError(
            f"this run needs {', '.join(needed)}, which might be secret and so was not recorded. Export it as it was"
        )
    arms = (
        replace(arm, env={name: os.environ[name] if is_withheld(value) else value for name, value in arm.env.items()})
        for arm in plan.arms
    )
    return replace(plan, arms=tuple(arms))
