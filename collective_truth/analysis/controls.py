"""Whether the planted faults were caught."""

from collections.abc import Sequence

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Control, Finding
from collective_truth.errors import UsageError
from collective_truth.plan.cases import parse_case
from collective_truth.plan.dtypes import DTYPES
from collective_truth.plan.injection import parse_injection


def is_planted_bit(finding: Finding, element: int | None = None) -> bool:
    """The lowest bit of that element of one output, or of its last, and nothing else: real damage may lie there too."""
    if finding.collective is None or finding.wrong != 1 or len(finding.parts) != 1:
        return False
    part, width = finding.parts[0], 2 * DTYPES[parse_case(finding.case).dtype].itemsize
    if part["role"] != "output" or len(part["samples"]) != 1:
        return False
    sample = part["samples"][0]
    got, expected = (sample[side].removesuffix(")")[-width:] for side in ("got", "expected"))
    lowest_bit = got[:-1] == expected[:-1] and {got[-1:], expected[-1:]} in _NEIGHBOURS
    return lowest_bit and sample["index"] == (part["elements"] - 1 if element is None else element)


_NEIGHBOURS = [{f"{digit:x}", f"{digit + 1:x}"} for digit in range(0, 16, 2)]


def judge_controls(launches: Sequence[LaunchView], world: int) -> list[Control]:
    """For each control case, one entry for each rank, from the last launch of it that ran to an end."""
    ended = (launch for launch in launches if launch.outcome != "abandoned" and len(launch.members) == world)
    last = {"".join(launch.start.get("cases", ())): launch for launch in ended}
    return [_judge(launch, case, rank) for case, launch in last.items() for rank in launch.members]


def _judge(launch: LaunchView, case: str, rank: int) -> Control:
    faults = [firing.fault for firing in launch.firings if firing.rank == rank]
    findings = [finding for finding in launch.findings if finding.rank == rank]
    element = _element(faults[0]) if faults else None
    software = launch.parts[rank].software or {}
    # Were the host to find a bit that was meant for the kernel, that would prove nothing of the kernel.
    by_right_path = element is None or (software.get("kernel", False) and "kernel_distrust" not in software)
    caught = bool(faults) and by_right_path and any(finding.collective for finding in findings)
    other_damage = launch.outcome != "finished" or not all(is_planted_bit(finding, element) for finding in findings)
    return Control(rank, "bitflip", case, bool(faults), caught, other_damage)


def _element(fault: str) -> int | None:
    try:
        return parse_injection(fault).at
    except UsageError:  # a damaged record
        return -1


def control_doubts(controls: Sequence[Control], kernel_used: bool) -> list[str]:
    if not controls:
        return ["no control ran, so nothing shows that the checker could have failed"]
    if missed := sorted({control.rank for control in controls if not control.caught}):
        ranks = len({control.rank for control in controls})
        return [f"the control was missed on {len(missed)} of {ranks} ranks, first on rank {missed[0]}"]
    if damaged := next((control for control in controls if control.other_damage), None):
        return [f"the control, {damaged.case}, went wrong in more ways than the one planted"]
    if kernel_used and len({control.case for control in controls}) < 2:
        return ["no control ran through the kernel, which checked the large cases"]
    return []
