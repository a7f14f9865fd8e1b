"""What a result concludes, in a form that can be laid beside another's."""

from collections.abc import Callable
from dataclasses import replace

from collective_truth.analysis.result import ArmResult, Result
from collective_truth.analysis.summaries import case_outcomes, digests_by_case


def arm_verdict(arm: ArmResult) -> str:
    """From the arm's own trials. Doubts about the whole run, such as a missed control, are not in it."""
    if arm.counts["wrong"]:
        return "corrupt"
    return "clean" if arm.counts["pass"] == arm.planned > 0 else "inconclusive"


def conclusions(result: Result, rename: Callable[[str], str] = str) -> dict[str, object]:
    """All that a bundle must keep. `rename` gives an arm's name in the bundle."""
    return {
        "verdict": result.verdict,
        "number of doubts": len(result.doubts),
        "seal": result.sealed,
        "completeness": result.stopped is None,
        "arms": [(rename(arm.name), arm.planned, +arm.counts) for arm in result.arms],
        "reading of the logs": [replace(trial.observed, warnings=()) for trial in result.trials],
        "findings": sorted((rename(f.arm), f.trial, f.rank, f.case, f.kinds, f.wrong) for f in result.findings),
        "hangs and errors": [(b.trial, b.outcome, b.phase, b.case, b.origin) for b in result.breaks],
        "controls": result.controls,
        "suspects": [(suspect.sender, suspect.receiver) for suspect in result.suspects.named],
        "cases": case_outcomes(result),
        "digests": digests_by_case(result),
    }
