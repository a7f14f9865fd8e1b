"""What each arm asked for, beside what its trials' logs say happened."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from collective_truth.analysis.known_bugs import KnownBug, known_rounding_difference
from collective_truth.analysis.result import ArmResult, Result
from collective_truth.backends import Backend, backend_for
from collective_truth.backends.base import Observed
from collective_truth.backends.nccl import RCCL
from collective_truth.backends.rccl_paths import DDA, MSCCL, OFF_SWITCHES
from collective_truth.plan.model import REGISTERED, SYMMETRIC, Arm

_LIBRARY_SETTINGS = ("NCCL_", "RCCL_", "FLAGCX_", "GLOO_", "HSA_", "HIP_", "ROCR_")
_CHOICES = {"NCCL_ALGO": "algorithm", "NCCL_PROTO": "protocol"}
_COPY_ENGINES = ("COPY_ENGINE", "HIERARCHICAL_CE")
_BANS = {"NCCL_P2P_DISABLE": "P2P", "NCCL_SHM_DISABLE": "SHM", "NCCL_IB_DISABLE": "NET/IB"}
# The first that is set decides.
_RUNNERS = {"FLAGCX_USE_HETERO_COMM": "uni", "FLAGCX_USE_HOST_COMM": "host", "FLAGCX_CLUSTER_SPLIT_LIST": "hybrid"}
_PATH_OF_SWITCH = {name: path for path, switch in OFF_SWITCHES.items() for name in switch}
# Only the lines of the subsystem TUNING show what these did, and `stress` does without those.
_SEEN_IN_TUNING = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_CTA_POLICY", "RCCL_LL128_FORCE_ENABLE")


def configuration(observed: Observed) -> tuple[object, ...]:
    choices = frozenset((tuning.algorithm, tuning.protocol) for tuning in observed.tuning)
    return observed.library, observed.version, observed.channels, observed.transports, observed.runners, choices


def bypasses(observed: Observed) -> list[str]:
    """The paths of RCCL's own by which the log shows calls to have gone."""
    used = {tuning.algorithm for tuning in observed.tuning}
    return [path for path in OFF_SWITCHES if path in used]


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
        arm.notes += _bypass_notes(arm)
    paths_shown = {path for arm in arms for path in bypasses(arm.observed)}
    alike: dict[object, list[ArmResult]] = defaultdict(list)
    for arm in arms:
        own = backend_for(arm.arm.backend) if arm.arm.backend else backend
        unread = [name for name in arm.arm.env if _is_unread(own, name)]
        # A log shows only some of the calls on RCCL's own paths, so it never proves that their switches did nothing.
        unseen = {k: v for k, v in arm.arm.env.items() if k not in unread and not _is_observable(own, arm, k)}
        unconfirmed = [name for name in unseen if _PATH_OF_SWITCH.get(name) not in paths_shown]
        if unread:
            arm.notes.append(f"{own.title} does not read {', '.join(unread)}")
        if unconfirmed and arm.trials:
            arm.notes.append(f"no log can confirm the effect of {', '.join(unconfirmed)}")
        if arm.observed.channels is not None or arm.observed.runners:
            hidden = (frozenset(unseen.items()), tuple(arm.arm.options), arm.arm.inject)
            alike[configuration(arm.observed), hidden].append(arm)
    for group in alike.values():
        first, *rest = sorted(group, key=lambda arm: bool(arm.arm.env))
        for arm in rest:
            no_effect = "" if first.arm.env or not arm.arm.env else "had no effect: "
            arm.notes.insert(0, f"{no_effect}it ran with the same configuration as {first.name}")


def _is_observable(backend: Backend, arm: ArmResult, name: str) -> bool:
    if name in _SEEN_IN_TUNING and all(tuning.algorithm in OFF_SWITCHES for tuning in arm.observed.tuning):
        return False
    return re.fullmatch(backend.observable, name) is not None


def _bypass_notes(arm: ArmResult) -> Iterator[str]:
    paths = bypasses(arm.observed)
    if paths:
        yield f"some calls bypassed the ring and the tree, by {' and '.join(paths)}"
    dda_is_off = OFF_SWITCHES[DDA].items() <= arm.arm.env.items()
    if arm.observed.dda_set_up and DDA not in paths and not dda_is_off:
        yield "RCCL set up DDA, but the log does not show which calls took it, if any"


def rounding_bug_on_path(result: Result) -> KnownBug | None:
    """Returns a known bug that changes only last bits, if a log shows that calls took the path that has it."""
    for arm in result.arms:
        seen = arm.observed
        for call in seen.tuning:
            if (call.collective, call.algorithm) != ("AllReduce", MSCCL):
                continue
            if bug := known_rounding_difference(seen.library, seen.version, result.plan.nproc, "all_reduce", call.size):
                return bug
    return None


def path_not_taken(result: Result, arm: Arm, observed: Observed) -> str | None:
    """What the arm asked for, and a trial's log does not show. A library may accept a window and then run its ring."""
    used = {tuning.algorithm for tuning in observed.tuning}
    if arm.memory == REGISTERED and not observed.registered:
        return "registered memory was"
    if arm.memory != SYMMETRIC:
        return None
    if used.isdisjoint({"SYMMETRIC", *_COPY_ENGINES}):
        return "symmetric memory was"
    policy = arm.env.get("NCCL_CTA_POLICY") or result.fingerprint.get("env.NCCL_CTA_POLICY", "")
    return "the copy engines were" if re.search("^[23]$|(?i:zero)", policy) and used.isdisjoint(_COPY_ENGINES) else None


def paths_not_taken(result: Result) -> Iterator[str]:
    for arm in result.arms:
        missed = (path_not_taken(result, arm.arm, trial.observed) for trial in arm.trials if trial.passed)
        if path := next(filter(None, missed), None):
            hint = _why_not_taken(arm, path)
            yield f"arm {arm.name}: the log does not show that {path} used" + (f". {hint}" if hint else "")


def _why_not_taken(arm: ArmResult, path: str) -> str | None:
    """Says what the library's settings or its version have to do with it, where that is known."""
    library, memory = arm.observed.library, arm.arm.memory
    release = tuple(map(int, re.findall(r"\d{1,3}", arm.observed.version or "")[:2]))
    if library == RCCL.title:
        for name, value in RCCL.memory_switches[memory].items():
            if arm.arm.env.get(name) != value:
                return f"RCCL needs {name}={value} for that"
        if memory == SYMMETRIC:
            return "RCCL needs cuMem for that, which some builds and GPUs lack even with NCCL_CUMEM_ENABLE=1"
    if library == "NCCL" and memory == SYMMETRIC and release:
        if release < (2, 27):
            return "Symmetric memory needs NCCL 2.27"
        if release < (2, 28) and "copy engines" in path:
            return "They need NCCL 2.28"
    return None


def _is_unread(backend: Backend, name: str) -> bool:
    return bool(backend.prefixes) and name.startswith(_LIBRARY_SETTINGS) and not name.startswith(backend.prefixes)


def _unmet(arm: ArmResult) -> list[str]:
    notes = [f"the library says that it ignored {name}" for name in arm.observed.ignored]
    for name, value in arm.arm.env.items():
        if instead := _instead(arm, name, value):
            notes.append(f"it asked for {name}={value}, but {instead}")
    return notes


def _instead(arm: ArmResult, name: str, value: str) -> str | None:
    """What the log shows, if that is not what this setting is for."""
    observed = arm.observed
    path = _PATH_OF_SWITCH.get(name)
    if path and OFF_SWITCHES[path].items() <= arm.arm.env.items() and path in bypasses(observed):
        return f"{path} was used"
    if observed.runners:
        return _other_runner(arm.arm.env, observed.runners, name)
    if observed.library not in ("NCCL", "RCCL"):
        return None
    if limit := re.fullmatch(r"NCCL_(MIN|MAX)_(NCHANNELS|CTAS)", name):
        return _other_channels(observed, limit[1], value)
    if name in _CHOICES:
        return _other_choice(arm, _CHOICES[name], value)
    return _other_transport(arm.arm.env, observed.transports, name, value)


def _other_runner(env: Mapping[str, str], runners: tuple[str, ...], name: str) -> str | None:
    deciding = next((switch for switch in _RUNNERS if env.get(switch, "0") != "0"), None)
    return f"the runner was {' and '.join(runners)}" if name == deciding and _RUNNERS[name] not in runners else None


def _other_channels(observed: Observed, bound: str, value: str) -> str | None:
    if value.isdecimal() and len(value) < 9 and observed.channels is not None:
        surplus = observed.channels - int(value)
        if surplus < 0 if bound == "MIN" else surplus > 0:
            return f"{observed.channels} channels were built"
    nvls = any(tuning.algorithm.startswith("NVLS") for tuning in observed.tuning)
    return "NVLS was used, which has channels of its own" if nvls and bound == "MAX" else None


def _other_choice(arm: ArmResult, choice: str, value: str) -> str | None:
    """`value` lists algorithms or protocols, or after ^ those to avoid. A list for each collective is not judged."""
    if ":" in value:
        return None
    listed, avoided = value.removeprefix("^").upper().replace("_", "").split(","), value.startswith("^")
    # A path that logs no protocol has none that this variable chooses, so its own name stands in.
    chosen = {tuning: getattr(tuning, choice) or tuning.algorithm for tuning in arm.observed.tuning}
    strays = [tuning for tuning, name in chosen.items() if (name.replace("_", "") in listed) == avoided]
    if strays:
        used = " and ".join(sorted({chosen[tuning] for tuning in strays}))
        collectives = ", ".join(sorted({tuning.collective for tuning in strays} - {""}))
        return f"{used} was used for {collectives or 'some calls'}"
    if any("algorithm/protocol" in reason for trial in arm.trials for reason in trial.unsupported):
        return f"the library refused {'some' if arm.observed.tuning else 'its'} collectives under it"
    return None


def _other_transport(env: Mapping[str, str], transports: tuple[str, ...], name: str, value: str) -> str | None:
    banned = _BANS.get(name) if value == "1" else None
    if banned in transports:
        return f"{banned} was used"
    match name, value:
        case "NCCL_P2P_LEVEL", "SYS" if env.get("NCCL_P2P_DISABLE") != "1":
            aim = "P2P"
        case "NCCL_SHM_DISABLE", "0" if env.get("NCCL_P2P_DISABLE") == "1":
            aim = "SHM"
        case "NCCL_NET", _:
            aim = f"NET/{value}"
        case _:
            return None
    missed = transports and aim.upper() not in map(str.upper, transports)
    return f"only {' and '.join(transports)} was used, and not {aim}" if missed else None
