"""Phrases that every report and figure must say alike."""

from collections.abc import Iterable
from pathlib import Path

from collective_truth.analysis.result import Finding, Result
from collective_truth.analysis.watch import ending_words
from collective_truth.analysis.words import count, some
from collective_truth.analysis.words import ranks as ranks
from collective_truth.backends import backend_for
from collective_truth.backends.base import Observed
from collective_truth.plan.privacy import Portable
from collective_truth.report.document import Command


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}" if share >= 0.095 else f"{share * 100:.2g}%"


def one_in(share: float | None) -> str:
    return "-" if share is None else f"1 in {int(1 / share):,}"


def size(nbytes: float) -> str:
    power = min(4, max(0, (int(nbytes).bit_length() - 1) // 10))
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def library(result: Result) -> str:
    """The library and each version of it that ran, from its own log where it writes one."""
    names = []
    for arm in result.arms:
        seen = [trial.observed for trial in arm.trials if trial.observed.version or trial.observed.inner]
        names += [_library(result, arm.name, each) for each in seen or [Observed()]]
    named = list(dict.fromkeys(names))
    # An arm that logged nothing adds no word to one that gave its version.
    return " and ".join(
        name for name in named if not any(other.startswith(f"{name} ") and " " not in name for other in named)
    )


def _library(result: Result, arm: str, seen: Observed) -> str:
    backend = result.plan.backend_of(arm)
    title = backend_for(backend).title
    version = seen.version or (seen.inner and result.fingerprint.get(f"{backend}.version"))
    return " ".join(
        filter(None, [title, version, seen.build and f"({seen.build})", seen.inner and f"over {seen.inner}"])
    )


def hardware(result: Result) -> str:
    facts = result.fingerprint
    if result.plan.device == "cpu":
        return "CPU"
    index = next((index for node in result.nodes for index in node.devices), 0)
    name = facts.get(f"device.{index}.name", result.plan.device)
    return (
        f"one shared {name}"
        if result.shared_device and facts.get("device.count", facts.get("gpu.count")) == "1"
        else name
    )


def caption(result: Result) -> str:
    """Backend, hardware, and whether faults were injected."""
    if result.header.watch:
        return _job_caption(result, result.header.watch.program)
    injected = f"INJECTED FAULTS: {some(result.plan.injections, 3)}" if result.plan.injections else "no injected faults"
    torch = result.fingerprint.get("torch.version", "unknown")
    return f"{library(result)}, torch {torch}, {count(result.plan.nproc, 'rank')} on {hardware(result)}; {injected}"


def _job_caption(result: Result, program: str) -> str:
    job = program if result.job_code is None else f"{program} ({ending_words(result.job_code)})"
    if not (libraries := sorted({library for world in result.watched for library in world.libraries})):
        return f"The job: {job}"
    facts, world = result.fingerprint, count(max(world.ranks for world in result.watched), "rank")
    named = " and ".join(f"{name} {facts.get(f'{name.lower()}.version', '')}".strip() for name in libraries)
    return f"{named}, torch {facts.get('torch.version', 'unknown')}, {world} on {hardware(result)}; {job}"


def ours(*words: str, purpose: str = "") -> Command:
    return Command(["collective-truth", *words], purpose)


def path_word(path: Path) -> str:
    """One that cannot be taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def with_paths(words: Iterable[str]) -> list[str]:
    """Recorded words, with this machine's paths in place of the placeholders."""
    return list(map(Portable(cwd=".").restore, words))


def arm_option(arm: str) -> list[str]:
    """An arm that is named after a path or a secret has a placeholder in its name."""
    return [] if "<" in arm else [f"--arm={arm}"]


def replay(result: Result, finding: Finding | None = None) -> Command:
    words = []
    if finding:
        words += [*arm_option(finding.arm), f"--trial={finding.trial}"]
        if finding.place:
            words.append(f"--program={finding.place.program}")
        elif finding.collective:
            words.append(f"--case={finding.case}")
    return ours("replay", path_word(result.path), *words)


def replay_command(result: Result, finding: Finding | None = None) -> str:
    return replay(result, finding).text
