"""What a user asked for, from a plan file and flags, and its resolution into a plan."""

import re
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from collective_truth.errors import UsageError, require_known
from collective_truth.plan.cases import Case, parse_case
from collective_truth.plan.faults import FAULTS, parse_injection
from collective_truth.plan.model import DEFAULT_START_TIMEOUT, DEFAULT_TIMEOUT, Arm, Plan, PlannedCall, Stress
from collective_truth.plan.multiply import multiplied
from collective_truth.plan.privacy import is_withheld, with_public_names
from collective_truth.plan.spelling import check_variable, require_straight_quotes
from collective_truth.plan.stress import draws_any_size, menu_cases
from collective_truth.plan.suites import suite_cases
from collective_truth.plan.traffic import Traffic

DEFAULT_REPEATS = 5
MAX_ARMS = 4096
MAX_REPEATS = 1_000_000
MAX_NPROC = 512
"""On one node."""
_MOST_RANKS_OF_A_JOB = 8
"""Where no count of devices decides."""
MAX_SECONDS = 30 * 86_400
DEFAULT_STRESS_SECONDS = 60.0
_BESIDE_THE_DEFAULT_SUITE = Stress(seconds=2, brief=True, trials=DEFAULT_REPEATS)

# Lower-case names are left alone, since some values are lists of them: KMP_AFFINITY=verbose,granularity=fine
_ANOTHER_VARIABLE = re.compile(r"[,;\s][A-Z_][A-Z0-9_]*=|[,;]$")


@dataclass(frozen=True)
class Request:
    """None or empty means "not said"."""

    name: str | None = None
    backends: tuple[str, ...] = ()
    """In order of preference."""
    device: str | None = None
    nproc: int | None = None
    suite: str | None = None
    """Several are joined with "+"."""
    repeats: int | None = None
    arms: tuple[Arm, ...] = ()
    routes: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    memories: tuple[str, ...] = ()
    """These three multiply the arms."""
    process: str | None = None
    skipped_routes: Mapping[str, str] = field(default_factory=dict)
    """Those that the machine turned out to lack."""
    needs_every_route: bool | None = None
    """One that the machine lacks is an error."""
    collectives: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    cases: tuple[str, ...] = ()
    inject: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    cold: str | None = None
    timeout: float | None = None
    duration: float | None = None
    seed: int | None = None
    unsafe: bool | None = None
    locate: bool | None = None
    rotate: bool | None = None
    required: tuple[str, ...] | None = None
    first_call: int | None = None
    start_timeout: float | None = None
    stress: Stress | None = None
    """Its limits are for the whole run, and are shared out among the trials."""
    traffic: Traffic | None = None
    """A real job's calls, which stress then makes in place of random ones."""
    expects_faults: bool | None = None
    """Some are known, so programs must neither stop at them nor be flooded by them."""
    known_wrong: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Each arm in which a baseline knows of wrong data -> the cases that it names."""
    unset: tuple[str, ...] = ()
    """Exported variables that must not reach the trials."""

    def overridden_by(self, flags: "Request") -> "Request":
        said = {f.name: value for f in fields(flags) if (value := getattr(flags, f.name)) not in (None, (), {})}
        if flags.suite:
            said.setdefault("cases", ())
        if flags.cases or flags.traffic:
            said = {"suite": None, "cases": (), "collectives": (), "dtypes": (), "counts": (), **said}
        return replace(self, **said)

    def check(self) -> None:
        """Refuse what is wrong on any machine, before anything slow starts."""
        for what, value, most in (("repeats", self.repeats, MAX_REPEATS), ("nproc", self.nproc, MAX_NPROC)):
            if value is not None and not 1 <= value <= most:
                raise UsageError(f"{what} must be from 1 to {most}, not {value}")
        stress = self.stress or Stress()
        if stress.calls is not None and stress.calls < 1:
            raise UsageError(f"calls must be at least 1, not {stress.calls}")
        for what, seconds in (("timeout", self.timeout), ("duration", self.duration), ("duration", stress.seconds)):
            if seconds is not None and not 0 < seconds <= MAX_SECONDS:
                raise UsageError(f"{what} must be above 0 and at most {MAX_SECONDS} seconds, not {seconds}")
        if self.cases and (self.suite or self.collectives or self.dtypes or self.counts):
            raise UsageError("cases given by id cannot be combined with a suite, collectives, dtypes or counts")
        if self.traffic and (self.cases or self.collectives or self.dtypes or self.counts):
            raise UsageError(
                "--like makes the job's own calls, and cannot be narrowed by collective, dtype, count or case"
            )
        if self.cold:
            require_known("cold start", self.cold, ("fork", "exec"))
        names = [arm.name for arm in self.arms]
        if len(set(names)) < len(names):
            raise UsageError(f"duplicate arm name {max(names, key=names.count)!r}")

    @property
    def is_for_stress(self) -> bool:
        return self.stress is not None and not self.stress.brief

    def usual_ranks(self, devices: int | None = None) -> int:
        """One for each device, and at least two; and no more than the job had, whose calls are to be made."""
        if not self.traffic:
            return max(2, devices or 0)
        return min(self.traffic.world, _MOST_RANKS_OF_A_JOB if devices is None else max(2, devices))

    def _arms(self) -> tuple[Arm, ...]:
        safe = [arm for arm in self.arms or (Arm("default", 0),) if self.unsafe or not arm.unsafe]
        if not safe:
            raise UsageError("every arm is marked unsafe. Add --unsafe to run them")
        arms = multiplied(safe, self.routes, self.libraries, self.memories, self.process)
        if len(arms) > MAX_ARMS:
            raise UsageError(f"that makes {len(arms)} arms, and there may be at most {MAX_ARMS}")
        return tuple(arm for arm in arms if arm.library or arm.route not in self.skipped_routes)

    def case_ids(self, world: int) -> tuple[str, ...]:
        narrowing, routes = (self.collectives, self.dtypes, self.counts), sorted({a.route for a in self._arms()})
        if self.traffic:
            return tuple(dict.fromkeys(self.traffic.cases(world)[0]))
        if self.is_for_stress:
            return tuple(case.id for case in menu_cases(world, *narrowing, self.cases, routes))
        if not self.cases:
            return tuple(case.id for case in suite_cases(self.suite or "quick", world, *narrowing, routes))
        chosen = [parse_case(text) for text in self.cases]
        for case in chosen:
            if obstacle := case.obstacle(world):
                raise UsageError(f"cannot run {case.id} at {world} ranks: {obstacle}")
        return tuple(dict.fromkeys(case.id for case in chosen))

    def resolved_arms(self, world: int) -> tuple[Arm, ...]:
        repeats = self.repeats or (1 if self.is_for_stress else None)  # one long process each
        arms = tuple(
            replace(arm, repeats=repeats or arm.repeats or DEFAULT_REPEATS, inject=arm.inject + self.inject)
            for arm in self._arms()
        )
        for spec in dict.fromkeys(spec for arm in arms for spec in arm.inject):
            parse_injection(spec, world)
        if marked := [name for arm in arms for name, value in arm.env.items() if is_withheld(value)]:
            raise UsageError(f"the value of {marked[0]} was withheld from the report. Put the real one in its place")
        return with_public_names(self._with_stress(arms, world))

    def _with_stress(self, arms: tuple[Arm, ...], world: int) -> tuple[Arm, ...]:
        chosen = self.suite or self.cases or self.collectives or self.dtypes or self.counts or self.duration
        if not (stress := self.stress or (None if chosen else _BESIDE_THE_DEFAULT_SUITE)):
            return arms
        each = self.shared_out(stress, arms, world)
        each = replace(each, keep_going=True, only_passed=True) if self.expects_faults else each
        if not (self.known_wrong and (each.brief or draws_any_size(each))):
            return tuple(replace(arm, stress=each) for arm in arms)
        planned = {replace(parse_case(case), count=0) for case in self.case_ids(world)}
        return tuple(replace(arm, stress=self._clear_of_known_faults(each, arm, planned)) for arm in arms)

    def _clear_of_known_faults(self, stress: Stress, arm: Arm, planned: set[Case]) -> Stress:
        if arm.name not in self.known_wrong:
            return stress
        # Stress will draw these at other sizes, so only those count that the user asked for and the route has.
        cases = map(parse_case, self.known_wrong[arm.name])
        wrong = tuple(case.id for case in cases if replace(case, count=0) in planned and case.is_offered_by(arm.route))
        # A suite does not show where a fault ends, so the brief programs after it keep to the very cases that passed.
        return replace(stress, known_wrong=wrong, exact=stress.brief)

    def shared_out(self, stress: Stress, arms: tuple[Arm, ...], world: int) -> Stress:
        trials = sum(min(arm.repeats, stress.trials or arm.repeats) for arm in arms)
        seconds = stress.seconds or (None if stress.calls else DEFAULT_STRESS_SECONDS)
        each = replace(stress, seconds=seconds and seconds / trials, calls=stress.calls and -(-stress.calls // trials))
        if self.traffic:
            like, left_out = self.traffic.cases(world)
            return replace(each, like=tuple(like), left_out=tuple(left_out))
        return each if stress.brief else replace(each, counts=self.counts, exact=bool(self.cases))

    def resolve(self, backend: str, device: str, world: int) -> Plan:
        if self.cold == "fork" and device != "cpu":
            raise UsageError(f"--cold fork is for the CPU only: a fork could inherit {device} driver state")
        narrowed = self.cases or self.collectives or self.dtypes or self.counts
        suite = "stress" if self.is_for_stress else self.suite or "quick"
        exact = self.case_ids(world) if self.traffic else self.cases
        named = (*self.collectives, *(parse_case(text).collective for text in exact))
        seed = secrets.randbits(48) if self.seed is None else self.seed
        return Plan(
            name=self.name or suite,
            backend=backend,
            device=device,
            nproc=world,
            cold=self.cold or ("fork" if device == "cpu" else "exec"),
            seed=seed,
            arms=self.resolved_arms(world),
            cases=self.case_ids(world),
            suite=None if narrowed else suite,
            timeout=self.timeout or DEFAULT_TIMEOUT,
            imports=self.imports,
            duration=self.duration,
            locate=self.locate is not False,
            rotate=self.rotate is not False,
            first_call=seed if self.first_call is None else self.first_call,
            start_timeout=self.start_timeout if self.timeout else DEFAULT_START_TIMEOUT,
            required=tuple(dict.fromkeys(named)) if self.required is None else self.required,
            skipped_routes=dict(self.skipped_routes),
        )


def check_arm_name(name: str) -> str:
    if not 0 < len(name) <= 200 or not name.isprintable():
        raise UsageError(f"an arm name needs 1 to 200 printable characters, not {name[:200]!r}")
    return name


def parse_arm(text: str) -> Arm:
    """`NAME:K=V K=V`, with shell quoting. Its repeats are left to the plan."""
    name, _, settings = require_straight_quotes(text).partition(":")
    try:
        pairs = [word.split("=", 1) for word in shlex.split(settings)]
        env = {key: check_variable(key, value) for key, value in pairs}
        if len(env) < len(pairs) or (env == {} and "=" in name):
            raise ValueError
    except ValueError:
        raise UsageError(f"cannot read --arm {text!r}. Write 'NAME:K=V K=V', with each variable once") from None
    for key, value in env.items():
        if _ANOTHER_VARIABLE.search(value):
            raise UsageError(
                f"--arm {text!r} would set {key} to {value!r}. Separate variables with spaces alone: 'NAME:K=V K=V'. "
                "If that is the value you mean, give it in a plan file"
            )
    return Arm(check_arm_name(name.strip()), 0, env)


def parse_seconds(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]*)?) ?([smhd]?)", text)):
        raise UsageError(f"cannot read the time {text!r}. Write 90s, 10m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}[match[2]]


def parse_calls(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,15}|[0-9]{1,3}(?:[,_][0-9]{3}){1,4})(?:e([0-9])|([kKM]))?", text.strip())):
        raise UsageError(f"cannot read the number of calls {text!r}. Write 5000, 50k or 1M")
    return int(re.sub("[,_]", "", match[1])) * 10 ** int(match[2] or {None: 0, "M": 6}.get(match[3], 3))


UNDAMAGED = "undamaged"

# Between them these give every fault something to damage, and let each kind be told from the others.
CASES = (
    "all_gather.list/float32/n=64",
    "all_gather.single/float32/n=64",
    "all_reduce/float32/n=64/op=sum",
    "all_reduce/float32/n=64/op=avg",
    "reduce_scatter.single/float32/n=64/op=sum",
    "all_gather.single/float32/n=65/mode=late",
    "all_gather.single/float32/n=262141",
)

_BLOCKED_SECONDS = 3.0
_SMALL, _LARGE = (PlannedCall(f"all_reduce/float32/n={count}/op=sum", buffer=1) for count in (64, 300_000))
_SEQUENCE = Stress(programs=1, keep_going=True, script=(_LARGE, *[_SMALL] * 40))
"""What the cases lack: a small call after a large one, a long run of one shape, and many calls."""


def selftest_request(request: Request, world: int) -> Request:
    if world < 2:
        raise UsageError("this needs at least 2 ranks: many of the faults are between ranks")
    if (
        "all" in request.routes
        or len(multiplied([Arm("", 0)], request.routes, request.libraries, request.memories, request.process)) > 1
    ):
        raise UsageError("the self-test takes one route, library and kind of memory at a time")
    return replace(request, name="selftest", nproc=world, arms=fault_arms(range(world)), cases=CASES, locate=False)


def fault_arms(ranks: range, sequences: bool = True) -> tuple[Arm, ...]:
    """One arm for each fault on each of `ranks`, named as it is injected, after the undamaged one."""
    damaged = (
        Arm(
            name=f"{fault.name}@{rank}",
            repeats=2 if fault.conditions.startswith("every") else 1,  # one trial with it, and one without
            inject=(f"{fault.name}@{rank}",),
            stress=_SEQUENCE if fault.needs_sequence else None,
            case_timeout=_BLOCKED_SECONDS if fault.name in ("hang", "lone-refusal") else None,
        )
        for fault in FAULTS.values()
        if sequences or not fault.needs_sequence
        for rank in ranks
    )
    return (Arm(UNDAMAGED, 2, stress=_SEQUENCE if sequences else None), *damaged)
