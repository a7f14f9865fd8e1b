"""The job's tensors as memory: where each lay when its call was made, and whether it still lies there."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import torch
from torch.utils.weak import TensorWeakRef

from collective_truth.watcher.digest import Element

Slots = tuple[torch.Tensor, tuple[int, ...]]
"""A tensor, and the elements in each of the slots that lie in it."""

_CONTIGUOUS = ""


@cache
def element_of(dtype: torch.dtype) -> Element:
    """Gives the unit of a digest. A complex number counts as two real ones, as it does for the library."""
    real = dtype.to_real()
    return Element(str(real).removeprefix("torch."), real.itemsize)


class Buffer:
    """One of a call's tensors. It is held weakly, since we may never learn that the call has ended."""

    __slots__ = ("_geometry", "_tensor", "_version", "element", "end", "layout", "slots", "start")

    def __init__(self, tensor: torch.Tensor, slots: tuple[int, ...], element: Element | None = None) -> None:
        """Raises ValueError if a digest of these slots would read outside the tensor."""
        self.element = element or element_of(tensor.dtype)
        self.slots = slots
        self._tensor = TensorWeakRef(tensor)
        self._geometry = tensor.shape, tensor.stride(), tensor.dtype
        self._version: int | None = None
        size = tensor.nbytes
        if sum(slots) * self.element.size != size or min(slots) < 0:
            raise ValueError("the splits do not fit the tensor")
        self.layout = _CONTIGUOUS
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            self.layout = str((*tensor.shape, *tensor.stride(), tensor.is_conj(), tensor.is_neg()))
            size = _extent(tensor) * tensor.itemsize
        self.start = tensor.data_ptr()
        self.end = self.start + size
        if not self._lies_in(tensor.untyped_storage()):
            raise ValueError("the tensor's storage has been freed")

    def _lies_in(self, storage: torch.UntypedStorage) -> bool:
        return self.start == self.end or 0 <= self.start - storage.data_ptr() <= storage.nbytes() - self.size

    @property
    def size(self) -> int:
        """The bytes from its first element to its last."""
        return self.end - self.start

    def tensor(self) -> torch.Tensor | None:
        """Gives the tensor, unless the job has dropped it, freed its storage, or pointed it at other memory."""
        tensor = self._tensor()
        if tensor is None or not self._lies_in(tensor.untyped_storage()):
            return None
        is_as_it_was = (
            tensor.data_ptr() == self.start and (tensor.shape, tensor.stride(), tensor.dtype) == self._geometry
        )
        return tensor if is_as_it_was else None

    def held(self) -> torch.Tensor | None:
        """Gives the tensor's object, wherever it now points, so that the caller can keep it alive."""
        return self._tensor()

    def slot_spans(self) -> list[tuple[int, int]]:
        """Gives the addresses between which each of its slots lies, if it is contiguous."""
        return list(pairwise(accumulate((slot * self.element.size for slot in self.slots), initial=self.start)))

    def note_version(self) -> None:
        """Remembers torch's count of writes, which all the views of a tensor share. Inference tensors have none."""
        tensor = self._tensor()
        if tensor is not None and not tensor.is_inference():
            self._version = tensor._version

    def was_written(self) -> bool:
        """Whether that count has moved since it was noted."""
        tensor = None if self._version is None else self._tensor()
        return tensor is not None and tensor._version != self._version

    def is_a_view(self) -> bool:
        """Whether its storage holds more than this tensor."""
        tensor = self._tensor()
        return tensor is None or tensor.nbytes != tensor.untyped_storage().nbytes()

    def storage_id(self) -> int | None:
        tensor = self._tensor()
        return None if tensor is None else tensor.untyped_storage()._cdata


def _extent(tensor: torch.Tensor) -> int:
    """Counts the elements from a tensor's first to its last, with the gaps between them."""
    if not tensor.numel():
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))


def overlap(these: Sequence[Buffer], those: Sequence[Buffer]) -> bool:
    """Whether one of these may share memory with one of those. Strided tensors that only interleave count too."""
    sides = enumerate((these, those))
    spans = sorted((each.start, each.end, side) for side, buffers in sides for each in buffers if each.end > each.start)
    furthest_end = [0, 0]
    for start, end, side in spans:
        if start < furthest_end[1 - side]:
            return True
        furthest_end[side] = max(furthest_end[side], end)
    return False


def overlap_each_other(buffers: Sequence[Buffer]) -> bool:
    """Whether any two of them may share memory."""
    spans = sorted((buffer.start, buffer.end) for buffer in buffers if buffer.size)
    return any(later_start < end for (_, end), (later_start, _) in pairwise(spans))


def copy_alike(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor to memory with the same strides and alignment, since libraries choose their path by those."""
    alignment = 256
    elements = _extent(tensor)
    memory = torch.empty(elements + alignment, dtype=tensor.dtype, device=tensor.device)
    offset = (tensor.data_ptr() - memory.data_ptr()) % alignment // tensor.itemsize
    memory[offset : offset + elements] = tensor.detach().as_strided([elements], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), offset)
