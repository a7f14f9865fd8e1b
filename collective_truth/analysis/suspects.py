"""Who is at fault. A bad sender makes every receiver report, so findings are laid out by sender and receiver."""

from collections import Counter
from collections.abc import Iterable, Sequence

from collective_truth.analysis.launches import LaunchView
from collective_truth.analysis.result import Finding, Suspect, Suspects
from collective_truth.evidence.folder import Record

Edge = tuple[int, int]
Blame = tuple[int | None, int | None]
"""(sender, receiver), with None for "any"."""


def edges_of(findings: Iterable[Finding]) -> Counter[Edge]:
    return Counter((source, finding.rank) for finding in findings for source in finding.sources)


def fewest_causes(edges: Iterable[Edge]) -> list[Blame]:
    """Greedily, the senders and receivers that each explain several bad edges; the edges left are links."""
    edges = set(edges)
    left = {edge for edge in edges if edge[0] != edge[1]}
    causes: list[Blame] = []
    while left:
        counts: Counter[Blame] = Counter(blame for s, r in left for blame in ((s, None), (None, r)))
        (sender, receiver), explained = counts.most_common(1)[0]
        if explained < 2:
            break
        causes.append((sender, receiver))
        left = {edge for edge in left if edge[0] != sender and edge[1] != receiver}
    causes += sorted(left)
    named = {rank for cause in causes for rank in cause}
    # A rank's own slot crosses no link.
    return causes + [(None, rank) for rank, same in sorted(edges) if rank == same and rank not in named]


def find_suspects(
    findings: Sequence[Finding], stages: Sequence[LaunchView], nodes: list[Record], world: int
) -> Suspects:
    counted = Counter({edge: n for edge, n in edges_of(findings).items() if 0 <= min(edge) <= max(edge) < world})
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
        notes.append("The damage is widespread: no few ranks or links explain it, which points to the software.")
        return Suspects(edges=dict(counted), notes=tuple(notes))
    if pairs and not in_pairs:
        notes.append("Groups of two did not show the fault, so the suspects rest on the full group alone.")
    seats = {
        rank: (node["name"], index)
        for node in nodes
        for rank, index in zip(node["ranks"], node["devices"], strict=False)
    }
    return Suspects(tuple(_describe(cause, seats) for cause in causes), bool(in_pairs), dict(counted), tuple(notes))


def _node_notes(stages: Sequence[LaunchView], nodes: list[Record]) -> list[str]:
    if len(nodes) < 2:
        return []
    failing = {tuple(stage.members) for stage in stages if stage.findings}
    return [
        f"{node['name']} is wrong on its own, with no network." for node in nodes if tuple(node["ranks"]) in failing
    ]


def _describe(cause: Blame, seats: dict[int, tuple[str, int]]) -> Suspect:
    def where(rank: int) -> str:
        return f"rank {rank} ({seats[rank][0]}, device {seats[rank][1]})" if rank in seats else f"rank {rank}"

    ranks = [rank for rank in cause if rank is not None]
    role = "link" if len(ranks) == 2 else "receiver" if cause[0] is None else "sender"
    hosts = tuple(dict.fromkeys(seats[rank][0].partition("#")[0] for rank in ranks if rank in seats))
    return Suspect(*cause, f"{role} {' -> '.join(map(where, ranks))}", hosts)
