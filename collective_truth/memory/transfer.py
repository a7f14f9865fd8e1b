"""Filling and checking an allocation from the host: in place on the CPU, else through bounded staging."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from collective_truth.memory.device import Device
from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.comparison import Difference, differences_in
from collective_truth.oracle.tiles import BLOCK

WINDOW = 8 << 20
_WORTH_PINNING = 1 << 20


class Transfer(Protocol):
    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> None: ...

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]: ...


def host_view(tensor: torch.Tensor) -> memoryview:
    return tensor.numpy().data


class InPlace:
    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> None:
        view = host_view(memory)
        if len(view) <= BLOCK and len(whole := b"".join([r.before.tile for r in regions])) == len(view):
            view[:] = whole  # for a small case, one copy costs less than one for each region
            return
        for region in regions:
            region.before.write(view[region.offset : region.offset + region.before.nbytes])

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]:
        view = host_view(memory)
        if len(view) <= BLOCK and b"".join([r.after.tile for r in regions if r.after]) == view.tobytes():
            return
        for region in regions:
            yield from differences_in(region, view[region.offset : region.offset + region.before.nbytes])


class Span(NamedTuple):
    """Part of a region, in bytes."""

    region: Region
    start: int
    length: int

    @property
    def offset(self) -> int:
        return self.region.offset + self.start


class Window(NamedTuple):
    """Spans that lie end to end, and so travel in one copy."""

    spans: list[Span]

    @property
    def nbytes(self) -> int:
        return self.spans[-1].offset + self.spans[-1].length - self.spans[0].offset

    def of(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.narrow(0, self.spans[0].offset, self.nbytes)

    def _parts(self, staged: torch.Tensor) -> Iterator[tuple[Span, memoryview]]:
        view, base = host_view(staged), self.spans[0].offset
        return ((span, view[span.offset - base : span.offset - base + span.length]) for span in self.spans)

    def render(self, staged: torch.Tensor) -> torch.Tensor:
        for span, view in self._parts(staged):
            span.region.before.write(view, span.start)
        return staged

    def differences(self, staged: torch.Tensor) -> Iterator[Difference]:
        for span, view in self._parts(staged):
            yield from differences_in(span.region, view, span.start)


def windows(regions: Iterable[Region]) -> Iterator[Window]:
    window = Window([])
    for region in regions:
        size = region.before.nbytes
        step = WINDOW if region.before.repeats else max(size, 1)
        for span in (Span(region, start, min(step, size - start)) for start in range(0, size, step)):
            if window.spans:
                adjacent = window.spans[0].offset + window.nbytes == span.offset
                if not adjacent or window.nbytes + span.length > WINDOW:
                    yield window
                    window = Window([])
            window.spans.append(span)
    if window.spans:
        yield window


class Staged:
    def __init__(self, device: Device) -> None:
        self._device = device

    def _staging(self, nbytes: int) -> torch.Tensor:
        return self._device.staging(nbytes, pinned=nbytes >= _WORTH_PINNING)

    def fill(self, memory: torch.Tensor, regions: Sequence[Region]) -> None:
        for window in windows(regions):
            window.of(memory).copy_(window.render(self._staging(window.nbytes)))

    def differences(self, memory: torch.Tensor, regions: Sequence[Region]) -> Iterator[Difference]:
        for window in windows(regions):
            yield from window.differences(self._staging(window.nbytes).copy_(window.of(memory)))
