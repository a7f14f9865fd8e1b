"""Compares fingerprints: two side by side, or every node of a run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from collective_truth.machine.facts import is_unknown, unknown

Fingerprint = Mapping[str, str]

_IDENTITY = re.compile(r"host\.name|(gpu|device)\.\d+\.bus")
_NUMBERED = re.compile(r"(gpu|device)\.\d+\.")
_MAX_NAMED = 4


@dataclass(frozen=True)
class Comparison:
    """Every key of either side is in exactly one of these."""

    differs: dict[str, tuple[str, str]]
    same: dict[str, str]
    unknown: dict[str, tuple[str, str]]
    """Unknown on either side. Two unknowns are never "the same"."""


@dataclass(frozen=True)
class Group:
    nodes: tuple[str, ...]
    differences: dict[str, tuple[str, str]]
    """Key -> the largest group's value and this group's. Empty for the largest group."""


def is_identity(key: str) -> bool:
    """The key tells like machines apart, and says nothing about how they behave."""
    return bool(_IDENTITY.fullmatch(key))


def compare(a: Fingerprint, b: Fingerprint) -> Comparison:
    comparison = Comparison({}, {}, {})
    for key in sorted({*a, *b}):
        left, right = _value(a, key), _value(b, key)
        if is_unknown(left) or is_unknown(right):
            comparison.unknown[key] = (left, right)
        elif left == right:
            comparison.same[key] = left
        else:
            comparison.differs[key] = (left, right)
    return comparison


def group_alike(by_node: Mapping[str, Fingerprint]) -> list[Group]:
    """Nodes with the same fingerprint, apart from identity keys. The largest group comes first."""
    nodes_by_traits: dict[frozenset[tuple[str, str]], list[str]] = {}
    for node, fingerprint in by_node.items():
        nodes_by_traits.setdefault(frozenset(_traits(fingerprint).items()), []).append(node)
    groups = sorted(nodes_by_traits.values(), key=len, reverse=True)
    return [Group(tuple(nodes), _differences(by_node[groups[0][0]], by_node[nodes[0]])) for nodes in groups]


def describe_groups(groups: Sequence[Group]) -> list[str]:
    """One sentence for each group; none for a single node."""
    if not groups or (len(groups) == 1 and len(groups[0].nodes) == 1):
        return []
    largest, *others = groups
    if not others:
        return [f"All {len(largest.nodes)} nodes are alike."]
    if len(largest.nodes) == 1:
        sentences = [f"No two nodes are alike; each is compared with {largest.nodes[0]}."]
    else:
        sentences = [f"{len(largest.nodes)} nodes are alike."]
    for group in others:
        changes = [f"{key} ({own}, not {usual})" for key, (usual, own) in group.differences.items()]
        verb = "has" if len(group.nodes) == 1 else "have"
        sentences.append(f"{_some(group.nodes)} {verb} another {_some(changes)}.")
    return sentences


def _value(fingerprint: Fingerprint, key: str) -> str:
    if key in fingerprint:
        return fingerprint[key]
    if key.startswith(("env.", "conf.")):
        unread_file = fingerprint.get(key.rpartition(".")[0], "")
        return unread_file if is_unknown(unread_file) else "not set"
    if numbered := _NUMBERED.match(key):
        count = fingerprint.get(f"{numbered[1]}.count", "")
        if count.isdecimal() and not any(other.startswith(numbered[0]) for other in fingerprint):
            return "no such device"
    return unknown("not recorded")


def _traits(fingerprint: Fingerprint) -> dict[str, str]:
    """Why a field is unknown does not set a node apart."""
    return {
        key: unknown("") if is_unknown(value) else value for key, value in fingerprint.items() if not is_identity(key)
    }


def _differences(usual: Fingerprint, own: Fingerprint) -> dict[str, tuple[str, str]]:
    changed = {key for key, _ in _traits(usual).items() ^ _traits(own).items()}
    return {key: (_value(usual, key), _value(own, key)) for key in sorted(changed)}


def _some(items: Sequence[str]) -> str:
    named = ", ".join(items[:_MAX_NAMED])
    return named if len(items) <= _MAX_NAMED else f"{named} and {len(items) - _MAX_NAMED} more"
