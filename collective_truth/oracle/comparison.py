"""From blocks whose bytes differ to a finding."""

import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from collective_truth.oracle.blueprint import Blueprint, Region
from collective_truth.oracle.diagnosis import Context, Diagnosis, Explanation
from collective_truth.oracle.findings import Damage, Part, Sample, in_order
from collective_truth.oracle.tiles import BLOCK, Array
from collective_truth.plan.collectives import ALL

# A finding counts every wrong element, but describes only this much.
_MAX_PARTS = 8
_MAX_RANGES = 8
_MAX_SAMPLES = 3
_BLOCKS_DIAGNOSED = 2


class Difference(NamedTuple):
    region: Region
    start: int
    """In bytes, within the region."""
    got: bytes


def differences_in(region: Region, got: memoryview, start: int = 0) -> Iterator[Difference]:
    """Compare `got`, the region's bytes from `start` on, with what they must be after the call."""
    if region.after is not None:
        size = BLOCK if region.after.repeats else len(got)
        for offset in region.after.differences(got, start):
            yield Difference(region, start + offset, bytes(got[offset : offset + size]))


@dataclass
class _Tally:
    region: Region
    wrong: int = 0
    blocks: int = 0
    ranges: list[list[int]] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)


def examine(blueprint: Blueprint, differences: Iterable[Difference], context: Context) -> Damage | None:
    """The finding, as it is recorded; None if every difference is one that the case allows."""
    damaged: dict[int, _Tally] = {}
    for region, start, got in _as_contiguous(blueprint, differences):
        assert region.after is not None
        expected = region.after.read(start, len(got))
        wrong = _wrong_elements(blueprint, region, start, got, expected)
        if not wrong.any():
            continue
        damage = damaged.setdefault(id(region), _Tally(region))
        _note(blueprint, damage, start // blueprint.truth.elements.itemsize, wrong, got, expected)
        if region.role == "output" and damage.blocks <= _BLOCKS_DIAGNOSED and len(damaged) <= _MAX_PARTS:
            damage.explanations += _explain(Diagnosis(blueprint, region, context, start, got, wrong))
    return _finding(blueprint, list(damaged.values()), context) if damaged else None


def _explain(diagnosis: Diagnosis) -> list[Explanation]:
    try:
        return diagnosis.explanations()
    except Exception:  # failing to explain a wrong result must not lose it
        traceback.print_exc()
        return [Explanation("unexplained", "holds unexplained values")]


def _as_contiguous(blueprint: Blueprint, differences: Iterable[Difference]) -> Iterator[Difference]:
    """Split each arranged region into its slots and the gaps between its elements."""
    bits = blueprint.truth.elements.bits
    for difference in differences:
        region = difference.region
        if region.role != "arranged":
            yield difference
            continue
        assert region.after is not None
        memory = np.frombuffer(difference.got, bits).copy()
        logical = memoryview(region.seen(memory))
        for slot in region.inner:
            yield from differences_in(slot, logical[slot.offset : slot.offset + slot.before.nbytes])
        memory[region.places] = np.frombuffer(region.after.tile, bits)[region.places]
        gaps = Region("guard", region.after, region.after, offset=region.offset)
        yield from differences_in(gaps, memoryview(memory.tobytes()))


def _wrong_elements(blueprint: Blueprint, region: Region, start: int, got: bytes, expected: bytes) -> Array:
    elements = blueprint.truth.elements
    wrong = np.frombuffer(got, elements.lane_bits) != np.frombuffer(expected, elements.lane_bits)
    if region.after and region.piece and blueprint.truth.is_reduced(region.piece):
        leniency = blueprint.truth.reduction(region.piece.destination).leniency
        if leniency:
            places = region.after.tile_positions(start, len(wrong), elements.lane.itemsize)
            with np.errstate(all="ignore"):
                wrong &= ~leniency(elements.decode(got), elements.decode(expected), places)
    return np.asarray(wrong.reshape(len(got) // elements.itemsize, -1).any(axis=1))


def _note(blueprint: Blueprint, damage: _Tally, first: int, wrong: Array, got: bytes, expected: bytes) -> None:
    damage.wrong += int(np.count_nonzero(wrong))
    damage.blocks += 1
    edges = np.flatnonzero(np.diff(wrong, prepend=False, append=False)).reshape(-1, 2) + first
    for low, high in edges[:_MAX_RANGES].tolist():
        if damage.ranges and (damage.ranges[-1][1] == low or len(damage.ranges) == _MAX_RANGES):
            damage.ranges[-1][1] = high
        else:
            damage.ranges.append([low, high])
    damage.ranges[-1][1] = int(edges[-1, 1])  # the last range takes in all that did not fit
    if damage.blocks == 1:
        for index in np.flatnonzero(wrong)[:_MAX_SAMPLES].tolist():
            got_text, expected_text = (_show(blueprint, content, index) for content in (got, expected))
            damage.samples.append(Sample(first + index, got_text, expected_text))


def _show(blueprint: Blueprint, content: bytes, index: int) -> str:
    elements = blueprint.truth.elements
    raw = content[index * elements.itemsize : (index + 1) * elements.itemsize]
    values = ", ".join(f"{v:.9g}" if elements.dtype.floating else str(v) for v in elements.decode(raw).tolist())
    return f"{values} (0x{raw[::-1].hex()})"


def _finding(blueprint: Blueprint, damaged: list[_Tally], context: Context) -> Damage:
    def source(region: Region) -> int | None:
        sent = region.role == "output" and region.piece is not None and region.piece.source != ALL
        return context.ranks[region.piece.source] if sent and region.piece else None

    parts, sentences, kinds = [], [], set()
    for damage in damaged[:_MAX_PARTS]:
        region = damage.region
        explanations = list(dict.fromkeys(damage.explanations or _NOT_OUTPUT[region.role]))
        ordered = in_order({explanation.kind for explanation in explanations})
        explanations.sort(key=lambda explanation: ordered.index(explanation.kind))
        kinds.update(ordered)
        joint = " and " if any(e.words.startswith("in part") for e in explanations) else ", or "
        sentences.append(f"{_name(blueprint, region)} {joint.join(e.words for e in explanations[:3])}")
        elements = region.before.nbytes // blueprint.truth.elements.itemsize
        ranges = [(low, high) for low, high in damage.ranges]
        parts.append(
            Part(region.role, region.slot, source(region), elements, damage.wrong, ranges, damage.samples, ordered)
        )
    more = f", and {len(damaged) - _MAX_PARTS} more places are wrong" if len(damaged) > _MAX_PARTS else ""
    return Damage(
        kinds=tuple(in_order(kinds)),
        summary=", ".join(dict.fromkeys(sentences)) + more,
        round=blueprint.truth.round_number,
        wrong=sum(damage.wrong for damage in damaged),
        sources=tuple(rank for damage in damaged if (rank := source(damage.region)) is not None),
        parts=tuple(parts),
    )


_NOT_OUTPUT = {
    "guard": [Explanation("guard-overwritten", "was overwritten")],
    "input": [Explanation("input-changed", "was changed")],
}


def _name(blueprint: Blueprint, region: Region) -> str:
    if region.role == "guard":
        return "a guard zone"
    if region.role == "input":
        return "the input"
    return f"slot {region.slot}" if len(blueprint.received) > 1 else "the output"
