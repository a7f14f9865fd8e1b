"""Finds the first of several builds in which a finding appears or vanishes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from collective_truth.analysis.result import EXIT_CODES, Result
from collective_truth.conductor.choice import choose_stack
from collective_truth.conductor.launchers import local_cluster
from collective_truth.conductor.routing import Routing
from collective_truth.errors import UsageError
from collective_truth.machine.host import library_hash
from collective_truth.narrow.lab import CALIBRATION_TRIALS, MAX_REPEATS, Lab, OutOfTime, Setup, repeats_for
from collective_truth.narrow.replay import replay_request
from collective_truth.narrow.shrink import Target, choose_target, shrinker_for
from collective_truth.plan.cases import parse_case
from collective_truth.plan.model import C_ROUTE, PER_RANK
from collective_truth.plan.multiply import library_names
from collective_truth.report import words
from collective_truth.report.document import Document, Section, Table, bullets


@dataclass(eq=False)
class Build:
    path: str
    name: str
    version: str | None = None
    failures: int = 0
    passes: int = 0
    skipped: str | None = None
    """Why it could not be tried."""
    lab: Lab | None = None

    @property
    def title(self) -> str:
        return f"{self.version} ({self.name})" if self.version and self.version not in self.name else self.name


@dataclass
class Bisection:
    target: Target
    builds: list[Build]
    needed: int
    """Trials that a build must pass, at the fault's rate, to be called free of it."""
    notes: list[str] = field(default_factory=list)

    def fails(self, build: Build) -> bool | None:
        return True if build.failures else False if build.passes >= self.needed else None

    @property
    def settled(self) -> list[Build]:
        return [build for build in self.builds if self.fails(build) is not None]

    @property
    def changes(self) -> list[tuple[Build, Build]]:
        return [(old, new) for old, new in pairwise(self.settled) if self.fails(old) != self.fails(new)]

    def between(self, old: Build, new: Build) -> list[Build]:
        return self.builds[self.builds.index(old) + 1 : self.builds.index(new)]

    @property
    def exit_code(self) -> int:
        """One build gets a verdict, as `git bisect run` needs."""
        if len(self.builds) == 1:
            return EXIT_CODES[{True: "corrupt", False: "clean", None: "inconclusive"}[self.fails(self.builds[0])]]
        return 0 if self.changes and not self.between(*self.changes[0]) else EXIT_CODES["inconclusive"]


class _Search:
    def __init__(self, found: Bisection, setup: Setup, lab: Lab, routing: Routing, say: Callable[[str], None]) -> None:
        self._found, self._setup, self._lab, self._routing, self._say = found, setup, lab, routing, say

    def run(self) -> None:
        while build := self._next():
            self._say(f"trying {build.name}")
            self._try(build)

    def _next(self) -> Build | None:
        """The two ends; then by halves. If the ends are alike, the fault may have come and gone, so all the rest."""
        found = self._found
        usable = [build for build in found.builds if not build.skipped]
        among = [build for build in usable if found.fails(build) is None]
        if ends := [build for build in usable[:1] + usable[-1:] if build in among]:
            return ends[0]
        if found.changes:
            among = [build for build in found.between(*found.changes[0]) if build in among]
        return among[len(among) // 2] if among else None

    def _try(self, build: Build) -> None:
        found = self._found
        if build.lab is None:
            try:
                arm = self._routing.fitted(replace(self._lab.arm, library=build.path))
            except UsageError as error:
                build.skipped = str(error)
                return
            build.version, build.lab = self._routing.build(arm).number, self._lab.through(arm)
        while found.fails(build) is None and not build.skipped:
            self._tally(build, min(max(1, build.passes), 8, found.needed - build.passes))
        if build.failures:
            # The rate may be lower here than it was in the run. Builds that have passed may then need more trials.
            self._tally(build, max(0, CALIBRATION_TRIALS - build.failures - build.passes))
            needed = repeats_for(build.failures, build.failures + build.passes)
            found.needed = min(MAX_REPEATS, max(found.needed, needed))

    def _tally(self, build: Build, trials: int) -> None:
        assert build.lab
        failures, passes = build.lab.failures(self._setup, trials) if trials else (0, 0)
        build.failures, build.passes = build.failures + failures, build.passes + passes
        if failures + passes < trials and not build.failures:
            build.skipped = "it refused a call, did not take the path asked for, or failed in another way"


def bisect(
    result: Result,
    libraries: Sequence[str],
    arm: str | None,
    case: str | None,
    budget: float,
    trusted: bool,
    say: Callable[[str], None],
) -> Bisection:
    if not libraries or len(set(libraries)) < len(libraries):
        raise UsageError("name each build once, with --library, the oldest first")
    target = choose_target(result, arm, case)
    if target.case and not parse_case(target.case).is_offered_by(C_ROUTE):
        raise UsageError(f"the C API has no such call as {target.case}. Choose another with --case")
    # The run's own build is not needed, and may be gone. Its processes are kept, since they decide the transport.
    arms = (replace(each, route=C_ROUTE, library=None, process=each.process or PER_RANK) for each in result.plan.arms)
    through_c = replace(result, plan=replace(result.plan, arms=tuple(arms)))
    request = replace(replay_request(through_c, target.arm, None, None, trusted), locate=False)
    builds = [Build(path, name) for path, name in library_names(libraries).items()]
    if (needed := repeats_for(target.failures, target.trials)) > MAX_REPEATS:
        raise UsageError(f"it showed in {target.failures} of {target.trials} trials, which is too rare to bisect")
    found, deadline = Bisection(target, builds, needed), time.monotonic() + budget
    with local_cluster(result.plan.nproc) as cluster, TemporaryDirectory(prefix="collective-truth-") as scratch:
        stack, place = choose_stack(cluster, request), (Path(scratch), deadline, target.trial)
        lab = Lab(cluster, stack, request, request.arms[0], target.outcome, bool(target.case), *place)
        setup = shrinker_for(result, target, lab, say).as_it_failed
        try:
            _Search(found, setup, lab, Routing(cluster, stack, request, result.plan.nproc), say).run()
        except OutOfTime:
            found.notes.append("The time budget ran out; raise --budget.")
    if doubt := _doubt(result, found):
        found.notes.append(f"{doubt} So no build is called free of it. Try `shrink`.")
        found.needed = max(found.needed, *(build.passes + 1 for build in builds))
    return found


def _doubt(result: Result, found: Bisection) -> str | None:
    """Why a build that passes may only show that the search does not make what the fault needs."""
    if result.plan.arm(found.target.arm).route != C_ROUTE and not any(build.failures for build in found.builds):
        return "It was found through torch, and has not been seen through the C API."
    software = (record for trial in result.trials if trial.arm == found.target.arm for record in trial.software)
    guilty = {digest for record in software for digest in record.libraries.values()}
    if result.header.origin:  # a launch that crashes has no such record
        guilty.add(result.header.origin.files.get(str(result.plan.arm(found.target.arm).library)))
    again = next((b for b in found.builds if found.fails(b) is False and library_hash(b.path) in guilty), None)
    return f"{again.name} is the very build in which it was found, and it did not show again." if again else None


def _answer(found: Bisection) -> str:
    if found.changes:
        old, new = found.changes[0]
        maybe = "".join(f", or already in {build.title}" for build in found.between(old, new))
        return f"It {'APPEARS' if new.failures else 'VANISHES'} in {new.title}{maybe}, after {old.title}"
    if not found.settled:
        return "INCONCLUSIVE: no build gave an answer"
    where = found.builds[0].title if len(found.builds) == 1 else "every build that gave an answer"
    return f"It is {'in' if found.settled[0].failures else 'not observed in'} {where}"


def _state(found: Bisection, build: Build) -> str:
    unsettled = "skipped" if build.skipped else "unsettled" if build.passes else "not tried"
    return {True: "fails", False: "passes", None: unsettled}[found.fails(build)]


def bisect_json(found: Bisection) -> dict[str, Any]:
    old, new = found.changes[0] if found.changes else (None, None)
    counted = ("version", "failures", "passes", "skipped")
    return {
        "answer": _answer(found),
        "outcome": found.target.outcome,
        "case": found.target.case,
        "change": new and ("appears" if new.failures else "vanishes"),
        "first": new and new.path,
        "before": old and old.path,
        "trials_needed": found.needed,
        "builds": [
            {"library": build.path, "state": _state(found, build), **{name: getattr(build, name) for name in counted}}
            for build in found.builds
        ],
        "notes": found.notes,
    }


def bisect_document(found: Bisection) -> Document:
    target = found.target
    rows = [[b.name, b.version or "", _state(found, b), str(b.failures), str(b.passes)] for b in found.builds]
    lines = [
        f"{target.outcome.capitalize()}: {target.case or 'outside any case'}, under arm {target.arm}.",
        f"A build passes after {words.count(found.needed, 'cold start')} without it.",
        *(f"It {'appears' if new.failures else 'vanishes'} again by {new.title}." for _, new in found.changes[1:]),
        *(f"{build.name} was skipped: {build.skipped}" for build in found.builds if build.skipped),
        *found.notes,
    ]
    table = Table(["build", "version", "result", "failed", "passed"], rows)
    return Document(_answer(found), bullets(lines, most=40), [Section("Builds", [table])])
