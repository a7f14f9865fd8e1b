"""One call, as a fault sees it: slots of real memory that it may damage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import Array


class Slot:
    """Part of a tensor, as bytes in logical order. `changed` is called whenever a write alters any."""

    def __init__(self, tensor: torch.Tensor, source: int | None, changed: Callable[[], None]) -> None:
        self.tensor, self.source, self._changed = tensor.detach(), source, changed
        self.elements, self.itemsize = tensor.numel(), tensor.element_size()
        self.nbytes = self.elements * self.itemsize
        self.floating = tensor.is_floating_point() or tensor.is_complex()
        self.earlier = b""

    def _flat(self) -> torch.Tensor:
        return self.tensor.resolve_conj().contiguous().as_strided((self.elements,), (1,)).view(torch.uint8)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return self._flat()[start:stop].cpu().numpy().tobytes() if self.elements else b""

    def write(self, content: bytes, start: int = 0) -> None:
        content = content[: self.nbytes - start]
        if content == self.read(start, start + len(content)):
            return
        flat = self._flat()
        flat[start : start + len(content)].copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        if self.tensor.is_conj() or not self.tensor.is_contiguous():
            self.tensor.copy_(flat.view(self.tensor.dtype).view(self.tensor.shape))
        self._changed()

    def restore(self, start: int = 0) -> None:
        self.write(self.earlier[start:], start)

    def flip(self, element: int, byte: int = 0) -> None:
        at = element * self.itemsize + byte
        self.write(bytes([self.read(at, at + 1)[0] ^ 1]), at)

    def values(self, content: bytes) -> Array:
        return elements_of(str(self.tensor.dtype).removeprefix("torch.")).decode(content)

    def recompute(self, change: Callable[[Array], Array]) -> None:
        if self.tensor.dtype != torch.bool:
            elements = elements_of(str(self.tensor.dtype).removeprefix("torch."))
            with np.errstate(all="ignore"):
                values = self.values(self.read())
                is_wide = self.floating or self.itemsize == 8
                self.write(elements.encode(change(values if is_wide else values.astype(np.int64))))

    def next_element(self) -> "Slot | None":
        """The element after this slot, if the tensor's storage reaches that far."""
        tensor = self.tensor
        span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        after = tensor.storage_offset() + (span if self.elements else 0)
        if (after + 1) * self.itemsize > tensor.untyped_storage().nbytes():
            return None
        return Slot(tensor.as_strided((1,), (1,), after), None, self._changed)

    def overlaps(self, others: Sequence["Slot"]) -> bool:
        return any(0 <= self.tensor.data_ptr() - other.tensor.data_ptr() < other.nbytes for other in others)


@dataclass(eq=False)
class Intercepted:
    collective: str
    inputs: list[Slot]
    outputs: list[Slot]
    op: str | None
    ranks: Sequence[int]
    """Group rank -> the rank that reports name. Slots' sources and `me` are of the latter kind."""
    me: int
    run_size: int
    only_source: int | None
    element: int | None
    fired: Callable[[], None]
    memory: dict[str, Any]
    """Kept from call to call, for this fault alone."""
    in_flight: list["Intercepted"]
    """Earlier async calls that nobody has waited on yet."""
    later: list[Callable[[], None]] = field(default_factory=list)

    @property
    def reduces(self) -> bool:
        return self.op is not None

    @property
    def received(self) -> list[Slot]:
        return [slot for slot in self.outputs if slot.elements and self.only_source in (None, slot.source)]

    @property
    def shape(self) -> object:
        return self.collective, [(slot.tensor.dtype, slot.elements) for slot in self.outputs]

    def own_share(self) -> Array:
        slot = self.inputs[self.ranks.index(self.me) if len(self.inputs) > 1 else 0]
        return slot.values(slot.earlier)

    def afterwards(self, step: Callable[[], None]) -> None:
        self.later.append(step)
