"""When two runs end differently: the axes along which they also differ, and the runs that would tell those apart."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from collective_truth.analysis.fingerprints import Comparison, is_identity


@dataclass(frozen=True)
class Axis:
    name: str
    keys: str
    """A pattern for the facts that belong to it. The first axis that matches has the fact."""
    experiment: str
    """A run that changes this axis alone, from the side that did `worse` towards the one that did `better`."""


AXES = (
    Axis("injected faults", r"run\.injected", "Repeat {worse} with the same --inject as {better}."),
    Axis(
        "library",
        r"backend|run\.library|flagcx\.version|library\..*",
        "On {worse}'s machine, with all else kept, load {better}'s library; and {worse}'s on {better}'s machine.",
    ),
    Axis(
        "torch",
        r"(torch|triton|python)\..*|flaggems",
        "On {worse}'s machine, install {better}'s Python and torch, and keep {worse}'s library if it is separate.",
    ),
    Axis("driver", r"gpu\.\d+\.(driver|firmware)", "Give {worse}'s machine {better}'s driver and firmware."),
    Axis(
        "platform",
        r"(os|platform|cpu|memory|limits|nic)\..*|gpu\.\d+\.(pcie_\w+|iommu)|device\.\d+\.peer_access|run\.other_nodes",
        "Run {worse}'s software and plan on {better}'s platform, with the same model of GPU.",
    ),
    Axis("GPU", r"(gpu|device)\..*", "Run {worse}'s software and plan on {better}'s GPUs, on the same platform."),
    Axis("settings", r"(env|conf)\..*|run\.(settings|imports)", "Repeat {worse} with {better}'s arms and variables."),
    Axis("world size", r"run\.(ranks|nodes|shared_device)", "Repeat {worse} with {better}'s ranks and nodes."),
    Axis("cases", r"run\.(cases|script)", "Run {worse}'s cases on {better}."),
    Axis("cold starts", r"run\.cold", "Repeat {worse} with {better}'s --cold."),
    Axis("other", r".*", "Repeat {worse} with {better}'s values for the other facts."),
)


@dataclass(frozen=True)
class Confound:
    axis: str
    keys: list[str]
    experiment: str


def confounds(facts: Comparison, worse: str, better: str) -> list[Confound]:
    return [
        Confound(axis.name, keys, axis.experiment.format(worse=worse, better=better))
        for axis, keys in _by_axis(key for key in facts.differs if not _is_same_file(key, facts)).items()
    ]


def unknown_axes(facts: Comparison) -> dict[str, list[str]]:
    """Axis -> the facts that may differ unseen."""
    return {axis.name: keys for axis, keys in _by_axis(facts.unknown).items()}


def _by_axis(keys: Iterable[str]) -> dict[Axis, list[str]]:
    grouped: dict[Axis, list[str]] = {axis: [] for axis in AXES}
    for key in keys:
        if not is_identity(key):
            grouped[next(axis for axis in AXES if re.fullmatch(axis.keys, key, re.DOTALL))].append(key)
    return {axis: keys for axis, keys in grouped.items() if keys}


def _is_same_file(key: str, facts: Comparison) -> bool:
    """One library, installed in two places."""
    return key.endswith(".path") and key.removesuffix("path") + "sha256" in facts.same
