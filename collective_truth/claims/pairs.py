"""Whether two sweeps may be shown as the same experiment."""

from collective_truth.analysis.result import Result
from collective_truth.claims.values import Options, allow
from collective_truth.errors import require_known


def _design(run: Result, counts: bool) -> dict[str, object]:
    design: dict[str, object] = {"arms": sorted(arm.name for arm in run.arms)}
    facts = run.fingerprint
    design |= {f"inherited {key}": value for key, value in facts.items() if key.startswith(("env.", "conf."))}
    if counts:
        design["ranks"] = run.plan.nproc
    for arm in run.arms:
        design[f"arm {arm.name}'s variables"] = arm.arm.env
        design[f"arm {arm.name}'s options"] = arm.arm.options
        design[f"arm {arm.name}'s injected faults"] = list(arm.arm.inject)
        if counts:
            design[f"arm {arm.name}'s trials"] = f"{arm.ran} of {arm.planned}"
    return design


def pair_differences(first: Result, second: Result, options: Options) -> list[str]:
    allow(options, "counts")
    counts = require_known("counts", options.get("counts", "same"), ("same", "any")) == "same"
    a, b = _design(first, counts), _design(second, counts)
    keys = ["arms"] if a["arms"] != b["arms"] else dict.fromkeys([*a, *b])
    return [f"{key}: {a.get(key, 'unset')} against {b.get(key, 'unset')}" for key in keys if a.get(key) != b.get(key)]
