"""The kernel that writes a reused buffer just before a call, and reads it just after, as a model's kernels would."""

from contextlib import suppress

import torch
import triton
import triton.language as tl

from collective_truth.memory.device import Device
from collective_truth.memory.transfer import host_view
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK

UNIT = 256
"""It copies whole multiples of this many bytes."""
_STEP, _MAX_PROGRAMS = 4096, 1024


@triton.jit(do_not_specialize=["units"])  # type: ignore[untyped-decorator]
def _relay(target, source, units: tl.int64, early: tl.constexpr, unit: tl.constexpr, step: tl.constexpr) -> None:  # type: ignore[no-untyped-def]  # noqa: ANN001
    if early:
        # The pause lets a successor that does not wait for our writes read before them.
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; nanosleep.u32 20000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
        )
    into, out_of = target.to(tl.pointer_type(tl.int32)), source.to(tl.pointer_type(tl.int32))
    words, turn = units * (unit // 4), tl.program_id(0).to(tl.int64)
    while turn * step < words:
        at = turn * step + tl.arange(0, step)
        tl.store(into + at, tl.load(out_of + at, mask=at < words), mask=at < words)
        turn += tl.num_programs(0)


def _copy(target: torch.Tensor, source: torch.Tensor, early: bool) -> None:
    nbytes = target.numel()
    # Wrapped, so that AMD's Triton has one variant for every size.
    pointers = (triton.reinterpret(tensor, tl.uint8) for tensor in (target, source))
    _relay[(min(_MAX_PROGRAMS, -(-nbytes // (4 * _STEP))),)](*pointers, nbytes // UNIT, early, UNIT, _STEP)


def _copies_rightly(device: Device, early: bool) -> bool:
    """With more steps than programs on a GPU, a ragged end, and nothing written beyond it."""
    blocks = 3 if device.is_host else 4 * _STEP * _MAX_PROGRAMS // BLOCK + 3
    content = b"".join(elements_of("uint8").payload(f"relay/{block}", BLOCK) for block in range(blocks))
    nbytes = len(content) - 3 * UNIT
    with device.selected(), suppress(Exception):  # whatever a vendor's Triton raises, the runtime can still copy
        source = device.allocate(len(content)).copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        target = device.allocate(len(content)).copy_(torch.zeros(len(content), dtype=torch.uint8, device="cpu"))
        _copy(target[:nbytes], source[:nbytes], early)
        return host_view(target.cpu()).tobytes() == content[:nbytes].ljust(len(content), b"\0")
    return False


def install(device: Device) -> None:
    """A wrong copy would be blamed on the library, so each variant is used only once the host has seen it work."""
    if _copies_rightly(device, early=False):
        device.copy_kernel = _copy
        hopper = (
            not device.is_host
            and not torch.version.hip
            and device.module.get_device_capability(device.torch_device)[0] >= 9
        )
        device.can_produce_early = hopper and _copies_rightly(device, early=True)
