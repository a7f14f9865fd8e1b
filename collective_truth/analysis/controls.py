"""Judges a control: was the planted bit found, and was anything else wrong beside it?"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Control, Finding, Trial
from collective_truth.errors import UsageError
from collective_truth.oracle.findings import KINDS, Part, in_order
from collective_truth.plan.faults import parse_injection
from collective_truth.records.run import Software

_BITS = re.compile(r"\(0x([0-9a-f]+)\)$")
"""How a sample's text ends."""


def is_planted_bit(finding: Finding, element: int | None = None) -> bool:
    """The lowest bit of that element of one output, or of its last, and nothing else: real damage may lie there too."""
    if finding.collective is None or finding.wrong != 1 or len(finding.parts) != 1:
        return False
    part = finding.parts[0]
    if part.role != "output" or _flipped_bits(part) != 1:
        return False
    return part.samples[0].index == (part.elements - 1 if element is None else element)


def _flipped_bits(part: Part) -> int | None:
    """The mask of the bits that differ in a part's only sample. None if it has several, or its record is damaged."""
    if len(part.samples) != 1:
        return None
    got = _BITS.search(part.samples[0].got)
    expected = _BITS.search(part.samples[0].expected)
    return int(got[1], 16) ^ int(expected[1], 16) if got and expected else None


def _could_be_planted(part: Part) -> bool:
    """The element is not compared, since the record of where the bit was planted may be lost."""
    return part.role == "output" and part.wrong == 1 and _flipped_bits(part) in (1, None)


def _explained(part: Part) -> Part:
    """The planted bit fits no explanation of the real damage around it, and must not make that another kind."""
    kinds = [kind for kind in part.kinds if kind != "unexplained"]
    return structs.replace(part, kinds=kinds) if kinds else part


def _without_planted_bit(finding: Finding) -> Finding | None:
    """What is left of a control's finding once the planted bit is taken out, if anything is."""
    if finding.collective is None:
        # Nothing is planted in the round trip or the verdict. Any other such name is a damaged case id.
        return finding if finding.case in ("round trip", "verdict") else None
    # The bit is planted in the last slot. Where that slot has other damage too, the two cannot be told apart.
    outputs = [part for part in finding.parts if part.role == "output"]
    planted = outputs[-1] if outputs and _could_be_planted(outputs[-1]) else None
    shared = outputs[-1] if outputs and not planted else None
    parts = tuple(_explained(part) if part is shared else part for part in finding.parts if part is not planted)
    if not parts:
        return None
    found = {kind for part in parts for kind in part.kinds} | ({"copy-broken"} & set(finding.kinds))
    kinds = tuple(in_order(found)) or ("unexplained",)
    return replace(
        finding,
        kinds=kinds,
        summary=f"in the control's call, beside the planted bit: {KINDS[kinds[0]]}",
        wrong=finding.wrong - 1 if planted else finding.wrong,
        sources=tuple(part.source for part in parts if part.source is not None),
        parts=parts,
    )


def further_damage(of_control: Iterable[Finding], known: Sequence[Finding]) -> list[Finding]:
    """A control's real damage, unless that rank has shown it in the same case already, with no planted bit in it."""
    real = filter(None, map(_without_planted_bit, of_control))
    return [new for new in real if all((new.arm, new.rank, new.case) != (f.arm, f.rank, f.case) for f in known)]


def real_damage(launches: Sequence[LaunchView]) -> list[Finding]:
    """All that was wrong beside the planted bit in the controls that finished, whether or not the trials showed it."""
    findings = (finding for launch in launches if launch.outcome == "finished" for finding in launch.findings)
    return further_damage(findings, known=())


def doubt_of_real_damage(controls: Sequence[Control], damage: Sequence[Finding]) -> str | None:
    """The doubt that the controls raise, if that damage is all that was amiss in them. A baseline may know it."""
    damaged = [control for control in controls if control.other_damage]
    described = {(finding.rank, finding.case) for finding in damage}
    if damaged and all((control.rank, control.case) in described for control in damaged):
        return _went_wrong(damaged[0])
    return None


def _went_wrong(control: Control) -> str:
    return f"the control, {control.case}, went wrong in more ways than the one planted"


def damaged_controls(launches: Sequence[LaunchView], known: Sequence[Finding]) -> Iterator[Trial]:
    """A control is a cold start like any other, so one with real damage counts as a further, wrong trial of its arm."""
    for launch in launches:
        if findings := further_damage(launch.findings, known):
            yield Trial(launch.start.arm, launch.start.trial, "wrong", findings, starts=1, is_control=True)


def judge_controls(launches: Sequence[LaunchView], world: int) -> list[Control]:
    """For each control case, one entry for each rank, from the last launch of it that ran to an end."""
    ended = (launch for launch in launches if launch.outcome != "abandoned" and len(launch.members) == world)
    last = {"".join(launch.start.cases or ()): launch for launch in ended}
    return [_judge(launch, case, rank) for case, launch in last.items() for rank in launch.members]


def _judge(launch: LaunchView, case: str, rank: int) -> Control:
    faults = [firing.fault for firing in launch.firings if firing.rank == rank]
    findings = [finding for finding in launch.findings if finding.rank == rank]
    element = _element(faults[0]) if faults else None
    software = launch.parts[rank].software or Software()
    # Were the host to find a bit that was meant for the kernel, that would prove nothing of the kernel.
    by_right_path = element is None or (software.kernel and not software.kernel_distrust)
    caught = bool(faults) and by_right_path and any(finding.collective for finding in findings)
    other_damage = launch.outcome != "finished" or not all(is_planted_bit(finding, element) for finding in findings)
    return Control(rank, "bitflip", case, bool(faults), caught, other_damage)


def _element(fault: str) -> int | None:
    try:
        return parse_injection(fault).at
    except UsageError:  # a damaged record
        return -1


def control_doubts(controls: Sequence[Control], launches: Sequence[LaunchView], kernel_used: bool) -> list[str]:
    """Why the controls do not prove the checker. A control that hung or failed says how."""
    if not controls:
        return ["no control ran, so nothing shows that the checker could have failed"]
    how_it_broke = ""
    if breaks := [launch.as_break() for launch in launches if launch.outcome in ("hang", "error")]:
        reason = breaks[-1].reason.partition("\n")[0]
        how_it_broke = f" ({breaks[-1].outcome}: {reason})"
    if missed := sorted({control.rank for control in controls if not control.caught}):
        ranks = len({control.rank for control in controls})
        return [f"the control was missed on {len(missed)} of {ranks} ranks, first on rank {missed[0]}{how_it_broke}"]
    doubts = []
    if damaged := next((control for control in controls if control.other_damage), None):
        doubts.append(_went_wrong(damaged) + how_it_broke)
    if kernel_used and len({control.case for control in controls}) < 2:
        doubts.append("no control ran through the kernel, which checked the large cases")
    return doubts
