"""The sections on what a run did and did not cover."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any

from collective_truth.analysis.effects import bypasses, rounding_bug_on_path
from collective_truth.analysis.known_bugs import KnownBug, known_rounding_difference
from collective_truth.analysis.result import ArmResult, Result, StressTotals, upper_bound
from collective_truth.analysis.summaries import (
    case_outcomes,
    digest_disagreements,
    digests_by_case,
    support_matrix,
    unchecked_cases,
)
from collective_truth.backends import backend_for
from collective_truth.backends.rccl_paths import OFF_SWITCHES
from collective_truth.plan.cases import LAYOUTS, MODES, VALUES, Case, parse_case
from collective_truth.plan.collectives import FORMS
from collective_truth.plan.dtypes import DTYPES, OPS
from collective_truth.plan.model import C_ROUTE, MEMORY_KINDS, PER_NODE
from collective_truth.plan.schedule import manners_of
from collective_truth.records.spans import from_mask
from collective_truth.report import words
from collective_truth.report.document import Bullets, Item, Section, Table, bullets
from collective_truth.routes import route_names


def matrix_section(result: Result) -> Section:
    matrix = support_matrix(result)
    dtypes = [name for name in DTYPES if any(name in row for row in matrix.values())]
    # Ops that fared alike share a line.
    ops_by_cells: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (call, op), row in matrix.items():
        ops_by_cells[(call, *(row.get(dtype, "").replace("wrong", "WRONG") for dtype in dtypes))].append(op)
    rows = [[call, " ".join(ops), *cells] for (call, *cells), ops in ops_by_cells.items()]
    return Section("Collectives", [Table(["collective", "op", *dtypes], rows)])


def tuning_section(result: Result) -> Section:
    arms_by_line: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for arm in result.arms:
        sizes: dict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)
        for tuning in arm.observed.tuning:
            sizes[tuning.collective, tuning.algorithm, tuning.protocol].append((tuning.size, tuning.channels))
        for choice, seen in sizes.items():
            known = sorted(size for size, _ in seen if size)
            used = sorted({channels for _, channels in seen})
            span = " to ".join(dict.fromkeys(map(words.size, known[:1] + known[-1:]))) or "?"
            channels = " to ".join(dict.fromkeys(str(n or "?") for n in (used[0], used[-1])))
            arms_by_line[(choice[0], span, *choice[1:], channels)].append(arm.name)
    rows = [[*line, words.some(arms)] for line, arms in sorted(arms_by_line.items(), key=lambda entry: entry[0][0])]
    headings = ["call", "sizes", "algorithm", "protocol", "channels used", "arms"]
    return Section("What the library chose", [Table(headings, rows)] if rows else [])


def digests_section(result: Result) -> Section:
    total = len(digests_by_case(result))
    lines = [
        f"{between} differ in {len(cases)} of {total} sums, such as {cases[0]}"
        if cases
        else f"{between} agree bit for bit"
        for between, cases in digest_disagreements(result).items()
        if total
        and (between != "arms" or len(result.arms) > 1)
        and (between != "trials" or len(result.trials) > len(result.arms))
    ]
    return Section("Sums that round (information: another order of addition is legitimate)", bullets(lines))


def known_fault_items(result: Result) -> list[Item]:
    """Tells of a known fault that is within rounding. It gives no finding, but it makes a model's ranks drift apart."""
    bug = _bug_behind_differing_sums(result) or rounding_bug_on_path(result)
    if bug is None:
        return []
    text = f"This library has a known fault, which is not the hardware's: {bug.title}."
    return [Item(text, [f"{bug.workaround} avoids it."], bug.url)]


def known_faults_section(result: Result) -> Section:
    items = known_fault_items(result)
    return Section("Known faults within rounding", [Bullets(items)] if items else [])


def _bug_behind_differing_sums(result: Result) -> KnownBug | None:
    for text in digest_disagreements(result)["ranks"]:
        case = parse_case(text)
        ranks = len(case.members(result.plan.nproc))
        nbytes = case.count * DTYPES[case.dtype].itemsize
        for seen in (arm.observed for arm in result.arms):
            if bug := known_rounding_difference(seen.library, seen.version, ranks, case.collective, nbytes):
                return bug
    return None


_AXES = {"call": "Collectives", "dtype": "Dtypes", "op": "Ops", "size": "Sizes", "group": "Groups", "manner": "Manners"}


def by_axis(totals: StressTotals) -> dict[str, dict[str, int]]:
    axes: dict[str, dict[str, int]] = defaultdict(dict)
    for key, calls in totals.covered.most_common():
        axis, _, value = key.partition(":")
        axes[axis][value] = calls
    return dict(axes)


def stress_section(result: Result) -> Section:
    totals, axes = result.stress, by_axis(result.stress)
    if not totals.programs:
        return Section("", [])
    lines = [
        f"{words.count(totals.calls, 'call')} in {words.count(totals.programs, 'program')}, at {totals.rate:,.0f} a "
        f"second; slots of up to {words.count(totals.largest, 'element')}, and up to {totals.deepest} async in flight.",
        f"{totals.caught} of {words.count(totals.planted, 'bit')} flipped on purpose along the way were caught.",
    ]
    if totals.wrong:
        lines.append(f"{words.count(totals.wrong, 'wrong result')}, counting each rank's.")
    if result.call_bound:
        programs = min(arm.stress.programs for arm in result.arms if arm.arm.stress)
        lines.append(
            f"At 95% confidence, a fault that strikes any call alike is rarer than {words.one_in(result.call_bound)}. "
            f"One that needs a certain call or order could still be in {words.percent(upper_bound(0, programs))} "
            "of programs."
        )
    if totals.refused:
        lines.append(f"{words.count(totals.refused, 'more call')} could not be checked, as they were refused.")
    if not any(arm.is_for_stress for arm in result.plan.arms):
        return Section("Calls back to back (`collective-truth stress` makes far more)", bullets(lines))
    for axis, title in _AXES.items():
        if axis in axes:
            lines.append(f"{title}: {', '.join(f'{value} {calls:,}' for value, calls in axes[axis].items())}.")
    rows = [
        [arm.name, f"{own.calls:,}", f"{own.rate:,.0f}", f"{own.wrong:,}", words.one_in(own.bound)]
        for arm in result.arms
        for own in [arm.stress]
    ]
    table = [Table(["arm", "calls", "a second", "wrong", "wrong at most"], rows)] if len(rows) > 1 else []
    return Section("Calls back to back", [*bullets(lines), *table])


def untested_section(result: Result) -> Section:
    return Section("What was not tested", bullets(list(not_tested(result)), most=40))


_MODES = {
    "late": "async calls in flight",
    "reused": "a buffer reused at once",
    "side_stream": "side streams",
    "graph": "graphs",
}


_AS_STREAMED: dict[tuple[str, object], str] = {
    ("mode", "reused"): "manner:reused buffer",
    ("in_place", None): "manner:in place",
    ("offset", None): "manner:unaligned",
}


Gap = tuple[str, str]
"""What was not tested: in a word or two, and in a sentence."""


def _untested_transports(result: Result) -> Iterator[Gap]:
    seen = {name.partition("/")[0] for trial in result.trials for name in trial.observed.transports}
    names = {"P2P": "P2P", "SHM": "shared memory", "NET": "the network"}
    if seen and (absent := ", ".join(text for name, text in names.items() if name not in seen)):
        why = " Ranks shared a GPU." if result.shared_device else ""
        yield absent, f"Transports that no log shows: {absent}.{why}"
    elif result.shared_device and not seen:
        yield "transports between GPUs", "Transports between GPUs: ranks shared one."


def _unseen_rccl_paths(result: Result) -> Iterator[Gap]:
    if not any(arm.observed.library == "RCCL" for arm in result.arms):
        return
    shown = {path for trial in result.trials for path in bypasses(trial.observed)}
    if absent := ", ".join(path for path in OFF_SWITCHES if path not in shown):
        yield "", f"RCCL's own paths that no log shows: {absent}. Most need 8 GPUs, and a release may lack some."


def calls_not_made(result: Result, arm: ArmResult) -> list[str]:
    """Of `stress --like`: for each of the job's calls that we or the library could not make, the reason."""
    stress = arm.arm.stress
    if not (stress and stress.like):
        return []
    checked = {result.plan.cases[number] for number in from_mask(arm.checked)}
    return [*stress.left_out, *(f"{case} was refused" for case in stress.like if case not in checked)]


def _untested_traffic(result: Result) -> Iterator[Gap]:
    reasons: Counter[str] = Counter()
    for arm in result.arms:
        if arm.stress.calls:
            reasons |= Counter(calls_not_made(result, arm))
        elif arm.arm.stress:
            reasons |= Counter(arm.arm.stress.left_out)
    topic = f"{reasons.total():,} of the job's calls"
    for reason, calls in reasons.most_common():
        yield topic, f"{calls:,} of the job's calls: {reason}."
        topic = ""


def _untested_axes(cases: Sequence[Case], stress: StressTotals, world: int, routes: Collection[str]) -> Iterator[Gap]:
    """From the cases and calls that were really checked."""

    def absent(field: str, known: Iterable[Any]) -> list[Any]:
        used = {getattr(case, field) for case in cases}
        return [value for value in known if value not in used and not streamed(field, value)]

    def streamed(field: str, value: object = None) -> bool:
        return stress.covered[_AS_STREAMED.get((field, value), f"{field}:{value}")] > 0

    offered = {call: row.name for call, row in FORMS.items() if not row.routes or set(row.routes).intersection(routes)}
    collectives = absent("collective", dict.fromkeys(offered.values()))
    forms = [call for call in absent("call", offered) if offered[call] not in collectives]
    rooted = any(case.root is not None for case in cases)
    axes = {
        "Collectives": collectives + forms,
        "Dtypes": absent("dtype", DTYPES),
        "Ops": absent("op", OPS) if any(case.op for case in cases) else [],
        "Roots": [words.ranks(roots)] if rooted and (roots := absent("root", range(world))) else [],
        "Ordering": [_MODES[mode] for mode in absent("mode", MODES)],
        "Layouts": absent("layout", LAYOUTS),
        "Edge values": absent("values", VALUES),
    }
    options = {"group": "subgroups", "in_place": "in-place calls", "offset": "unaligned tensors"}
    unused = (field for field in options if not (streamed(field) or any(getattr(case, field) for case in cases)))
    axes["Also"] = [options[field] for field in unused]
    if stress.calls:
        axes["In calls back to back"] = [manner for manner in manners_of(routes) if not streamed("manner", manner)]
    else:
        axes["Also"].append("many calls back to back")
    for title, values in ((title, ", ".join(values)) for title, values in axes.items() if values):
        yield values if title == "Also" else f"some {title.lower().removeprefix('in ')}", f"{title}: {values}."
    yield (
        "larger sizes",
        f"Slots of more than {words.count(max([stress.largest, *(case.count for case in cases)]), 'element')}.",
    )


def _untested_on_amd(result: Result) -> Iterator[Gap]:
    if any(record.fnuz for record in result.software):
        yield (
            "float8 as torch encodes it",
            "float8 in the OCP encoding, which torch's float8_e4m3fn and float8_e5m2 have. This library reads those "
            "types as FNUZ, and was checked against that. Its products of OCP numbers are not what torch means.",
        )
    plan = result.plan
    grouped = [arm.name for arm in plan.arms if arm.process == PER_NODE and plan.backend_of(arm.name) == "rccl"]
    if grouped:
        yield (
            "DDA" if len(grouped) == len(plan.arms) else "",
            f"RCCL's DDA and direct reduce-scatter, in {words.some(grouped)}. RCCL takes them only where each rank "
            "has a process of its own: use --process rank.",
        )


def not_tested(result: Result) -> Iterator[str]:
    return (sentence for _, sentence in _gaps(result))


def untested_topics(result: Result) -> list[str]:
    """Cases that were planned and not checked come first."""
    outcomes = Counter(case_outcomes(result).values())
    counted = (words.count(outcomes[word], f"{word} case") for word in ("unsupported", "skipped") if outcomes[word])
    return [*counted, *(topic for topic, _ in _gaps(result) if topic)]


def _gaps(result: Result) -> Iterator[Gap]:
    plan = result.plan
    yield from _untested_traffic(result)
    if plan.nproc == 1:
        yield "communication", "Communication: there was one rank."
    else:
        yield from _untested_transports(result)
        yield from _unseen_rccl_paths(result)
    if plan.device == "cpu":
        yield "any GPU", "Any GPU, and any GPU library."
    if len(result.nodes) == 1:
        yield "more nodes", f"More than one node, or any world size but {plan.nproc}."
    yield from _untested_on_amd(result)
    checked = from_mask(reduce(or_, (arm.checked for arm in result.arms)))
    routes = {arm.route for arm in plan.arms}
    yield from _untested_axes([parse_case(plan.cases[number]) for number in checked], result.stress, plan.nproc, routes)
    yield from (("", f"Route {route}, which was skipped: {why}.") for route, why in plan.skipped_routes.items())
    if others := [route for route in route_names() if route not in routes and route not in plan.skipped_routes]:
        yield "other routes", f"Routes: {', '.join(others)}."
    if C_ROUTE in routes and (kinds := [k for k in MEMORY_KINDS if all(arm.memory != k for arm in plan.arms)]):
        yield "some kinds of memory", f"Memory: {', '.join(kinds)}."
    for word in ("unsupported", "skipped"):
        for reason, names in unchecked_cases(result, word).items():
            named = words.some(names, 1 if word == "unsupported" else 12)
            yield "", f"{words.count(len(names), 'case')} {word} ({reason}): {named}."
    idle = {function for record in result.software for function in record.idle_overrides.values()}
    yield from ((function, f"{function}, in trials where no checked case called it.") for function in sorted(idle))
    if caveat := backend_for(plan.backend).caveat:
        yield "", caveat
