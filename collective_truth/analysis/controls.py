"""Whether the planted faults were caught."""

from collections.abc import Sequence

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Control


def judge_controls(launches: Sequence[LaunchView], world: int) -> list[Control]:
    """One entry for each rank, from the last control that ran to an end; none if there is none."""
    ended = [launch for launch in launches if launch.outcome != "abandoned" and len(launch.members) == world]
    if not ended:
        return []
    launch, controls = ended[-1], []
    fired = {firing.rank for firing in launch.firings}
    by_rank: dict[int, list[tuple[bool, bool]]] = {rank: [] for rank in launch.members}
    for finding in launch.findings:
        planted = finding.collective is not None
        by_rank.setdefault(finding.rank, []).append(
            (planted, planted and finding.wrong == 1 and "flipped-bits" in finding.kinds)
        )
    for rank in launch.members:
        caught = rank in fired and any(planted for planted, _ in by_rank[rank])
        other_damage = launch.outcome != "finished" or not all(exact for _, exact in by_rank[rank])
        controls.append(
            Control(rank, "bitflip", "".join(launch.start.get("cases", ())), rank in fired, caught, other_damage)
        )
    return controls


def control_doubts(controls: Sequence[Control]) -> list[str]:
    if not controls:
        return ["no control ran, so nothing shows that the checker could have failed"]
    if missed := [control.rank for control in controls if not control.caught]:
        return [f"the control was missed on {len(missed)} of {len(controls)} ranks, first on rank {missed[0]}"]
    if any(control.other_damage for control in controls):
        return [f"the control, {controls[0].case}, went wrong in more ways than the one planted"]
    return []
