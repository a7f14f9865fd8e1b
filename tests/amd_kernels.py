"""Compiles the product's Triton kernels for one AMD GPU, with no such GPU. Usage: python amd_kernels.py gfx942

The product's own code launches them, on host memory, so their arguments and options are those of a real run. Triton
compiles each launch and does not run it. This prints JSON: for each kernel that was compiled, or is called by one that
was, the number of its variants.
"""

import ast
import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from collective_truth.memory import producer, stamps
from collective_truth.memory.accelerated import Accelerated
from collective_truth.memory.device import Device
from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.stock import Stamps
from collective_truth.oracle.tiles import BLOCK, Message
from collective_truth.watcher.buffers import element_of
from collective_truth.watcher.device import DeviceDigests
from collective_truth.watcher.digest import Weights

WATCHED_DTYPES = (
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
)


def launch_every_kernel():
    """A new kernel, or a new variant of one, needs a launch here."""
    device = Device.select("cpu", 0)
    memory, message = device.allocate(2 * BLOCK), Message(bytes(BLOCK), 2 * BLOCK)
    regions = [Region("input", message, message)]
    accelerated = Accelerated(device)
    accelerated.fill(memory, regions)
    accelerated._start_check(memory, regions)
    assert accelerated.trusted, accelerated.distrust  # it keeps a launch's error there

    rows = torch.zeros(1, 5, dtype=torch.int64).numpy()
    stamper = stamps.Stamper(device, memory, Stamps(bytes(BLOCK), rows, rows))
    stamper.fill(0)
    stamper.missing(0, filled=False)

    producer._copy(memory, memory, early=False)  # the early variant is launched only on NVIDIA's GPUs

    digests = DeviceDigests(device.torch_device, Weights(b"tests"))
    for dtype in WATCHED_DTYPES:
        for is_summed in (True, False):
            digests.digest(memory.data_ptr(), element_of(dtype), [64], is_summed)


def with_callees(kernel):
    yield kernel
    names = {node.id for node in ast.walk(ast.parse(kernel.src)) if isinstance(node, ast.Name)}
    for name in names - {kernel.fn.__name__}:
        if isinstance(callee := kernel.fn.__globals__.get(name), JITFunction):
            yield from with_callees(callee)


def main(architecture):
    target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
        )
    )
    variants, run = defaultdict(set), JITFunction.run

    def compile_only(kernel, *arguments, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assert compiled.asm["hsaco"].startswith(b"\x7fELF") and architecture in compiled.asm["amdgcn"]
        for each in with_callees(kernel):
            variants[f"{each.fn.__module__}.{each.fn.__name__}"].add(compiled.hash)
        return compiled

    JITFunction.run = compile_only
    launch_every_kernel()
    print(json.dumps({name: len(hashes) for name, hashes in variants.items()}))


if __name__ == "__main__":
    main(sys.argv[1])
