"""Who is at fault. A bad sender makes every receiver report, so findings are laid out by sender and receiver."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Finding, Suspect, Suspects
from collective_truth.records.common import Node

Edge = tuple[int, int]
Blame = tuple[int | None, int | None]
"""(sender, receiver), with None for "any"."""


def edges_of(findings: Iterable[Finding]) -> Counter[Edge]:
    return Counter((source, finding.rank) for finding in findings for source in finding.sources)


def fewest_causes(edges: Iterable[Edge]) -> list[Blame]:
    """Greedily, the senders and receivers that each explain several bad edges; the edges left are links."""
    edges = set(edges)
    explains: dict[Blame, set[Edge]] = defaultdict(set)
    for sender, receiver in sorted(edges):
        if sender != receiver:
            explains[sender, None].add((sender, receiver))
            explains[None, receiver].add((sender, receiver))
    causes: list[Blame] = []
    while explains and len(explains[cause := max(explains, key=lambda blame: len(explains[blame]))]) > 1:
        causes.append(cause)
        for sender, receiver in list(explains[cause]):
            explains[sender, None].remove((sender, receiver))
            explains[None, receiver].remove((sender, receiver))
    causes += sorted({edge for left in explains.values() for edge in left})
    named = {rank for cause in causes for rank in cause}
    # A rank's own slot crosses no link.
    return causes + [(None, rank) for rank, same in sorted(edges) if rank == same and rank not in named]


def likeliest_link(edges: Iterable[Edge]) -> list[Edge]:
    """In a ring, the rank before a bad link has its slot damaged for all, and the rank after it gets all damaged."""
    crossing = [edge for edge in edges if edge[0] != edge[1]]
    if not crossing:
        return []
    sender, receiver = (Counter(ranks).most_common(1)[0][0] for ranks in zip(*crossing, strict=True))
    return [(sender, receiver)] if sender != receiver else []


def find_suspects(findings: Sequence[Finding], stages: Sequence[LaunchView], nodes: list[Node], world: int) -> Suspects:
    return suspects_among(range(world), findings, stages, nodes)


def suspects_among(
    ranks: Collection[int], findings: Sequence[Finding], stages: Sequence[LaunchView], nodes: list[Node]
) -> Suspects:
    world = len(ranks)
    counted = Counter({edge: n for edge, n in edges_of(findings).items() if all(rank in ranks for rank in edge)})
    if world < 3 or not findings:
        return Suspects(edges=dict(counted))  # between two ranks, sender, link and receiver cannot be told apart
    pairs = [stage for stage in stages if len(stage.members) == 2]
    # Only what a pair's member got from the other counts: a ring forwards damage, a pair has nobody in between.
    in_pairs = set(edges_of(finding for stage in pairs for finding in stage.findings)) or {
        (other, finding.rank)
        for stage in pairs
        for finding in stage.findings
        for other in stage.members
        if other != finding.rank
    }
    causes = fewest_causes(in_pairs or counted) or [(None, rank) for rank in sorted({f.rank for f in findings})]
    notes = _node_notes(stages, nodes)
    implicated = {sender if receiver is None else receiver for sender, receiver in causes}
    if len(implicated) > world // 2 or len(causes) > world:
        cause = "points to the software" + ("" if in_pairs else ", or to a link whose damage others pass on")
        notes.append(f"The damage is widespread: no few ranks or links explain it, which {cause}.")
        return Suspects(edges=dict(counted), notes=tuple(notes))
    if pairs and not in_pairs:
        notes.append("Groups of two did not show the fault, so the suspects rest on the full group alone.")
    locations = dict(_locations(nodes))
    return Suspects(tuple(_describe(cause, locations) for cause in causes), bool(in_pairs), dict(counted), tuple(notes))


def _node_notes(stages: Sequence[LaunchView], nodes: list[Node]) -> list[str]:
    if len(nodes) < 2:
        return []
    failing = {tuple(stage.members) for stage in stages if stage.findings}
    return [f"{node.name} is wrong on its own, with no network." for node in nodes if tuple(node.ranks) in failing]


def _locations(nodes: list[Node]) -> Iterator[tuple[int, tuple[str, str]]]:
    """Each rank, with its node and its device."""
    for node in nodes:
        buses = dict(enumerate(node.buses))
        for at, (rank, index) in enumerate(zip(node.ranks, node.devices, strict=False)):
            yield rank, (node.name, f"{index} at PCI {buses[at]}" if buses.get(at) else str(index))


def _describe(cause: Blame, locations: dict[int, tuple[str, str]]) -> Suspect:
    def where(rank: int) -> str:
        return (
            f"rank {rank} ({locations[rank][0]}, device {locations[rank][1]})" if rank in locations else f"rank {rank}"
        )

    ranks = [rank for rank in cause if rank is not None]
    role = "link" if len(ranks) == 2 else "receiver" if cause[0] is None else "sender"
    hosts = tuple(dict.fromkeys(locations[rank][0].partition("#")[0] for rank in ranks if rank in locations))
    return Suspect(*cause, f"{role} {' -> '.join(map(where, ranks))}", hosts)
