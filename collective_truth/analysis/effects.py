"""What each arm asked for, beside what its trials' logs say happened."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from collective_truth.analysis.result import ArmResult
from collective_truth.backends import Backend
from collective_truth.backends.observed import Observed

_LIBRARY_SETTINGS = ("NCCL_", "RCCL_", "FLAGCX_", "GLOO_", "HSA_", "HIP_", "ROCR_")


def configuration(observed: Observed) -> tuple[object, ...]:
    choices = frozenset((tuning.algorithm, tuning.protocol) for tuning in observed.tuning)
    return observed.library, observed.version, observed.channels, observed.transports, observed.runners, choices


def describe_effects(backend: Backend, arms: Sequence[ArmResult]) -> None:
    """Fills in each arm's `observed` and `notes`."""
    for arm in arms:
        answered = [trial for trial in arm.trials if trial.outcome in ("pass", "wrong")] or arm.trials
        seen = Counter(configuration(trial.observed) for trial in answered)
        if seen:
            usual, count = seen.most_common(1)[0]
            arm.observed = next(trial.observed for trial in answered if configuration(trial.observed) == usual)
            if count < len(answered):
                arm.notes.append(f"its trials differ: only {count} of {len(answered)} ran with the configuration shown")
        arm.notes += _unmet(arm)
    alike: dict[object, list[ArmResult]] = defaultdict(list)
    for arm in arms:
        unread = [name for name in arm.arm.env if _is_unread(backend, name)]
        unseen = {k: v for k, v in arm.arm.env.items() if k not in unread and not re.fullmatch(backend.observable, k)}
        if unread:
            arm.notes.append(f"{backend.title} does not read {', '.join(unread)}")
        if unseen and arm.trials:
            arm.notes.append(f"no log can confirm the effect of {', '.join(unseen)}")
        if arm.observed.channels is not None or arm.observed.runners:
            hidden = (frozenset(unseen.items()), tuple(arm.arm.options), arm.arm.inject)
            alike[configuration(arm.observed), hidden].append(arm)
    for group in alike.values():
        first, *rest = sorted(group, key=lambda arm: bool(arm.arm.env))
        for arm in rest:
            no_effect = "" if first.arm.env or not arm.arm.env else "had no effect: "
            arm.notes.insert(0, f"{no_effect}it ran with the same configuration as {first.name}")


def _is_unread(backend: Backend, name: str) -> bool:
    return bool(backend.prefixes) and name.startswith(_LIBRARY_SETTINGS) and not name.startswith(backend.prefixes)


def _unmet(arm: ArmResult) -> list[str]:
    env, observed = arm.arm.env, arm.observed
    notes = [f"the library says that it ignored {name}" for name in observed.ignored]
    if observed.library not in ("NCCL", "RCCL"):
        return notes
    for name, value in env.items():
        limit = re.fullmatch(r"NCCL_(MIN|MAX)_(NCHANNELS|CTAS)", name)
        if limit and value.isdecimal() and len(value) < 9 and observed.channels is not None:
            short = observed.channels - int(value)
            if short < 0 if limit[1] == "MIN" else short > 0:
                notes.append(f"it asked for {name}={value}, but {observed.channels} channels were built")
        if name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE") and value == "1" and name[5:8] in observed.transports:
            notes.append(f"it asked for {name}=1, but {name[5:8]} was used")
    return notes
