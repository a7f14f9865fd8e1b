"""The real kernel against the host oracle: on a GPU where there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from collective_truth.oracle.blueprint import Blueprint, Region
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import parse_case
from collective_truth.worker import transfer
from collective_truth.worker.arena import Arenas
from collective_truth.worker.device import Device

KIND = "cuda" if torch.cuda.is_available() else "cpu"
if KIND == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")

from collective_truth.worker import kernel  # noqa: E402
from collective_truth.worker.accelerated import Accelerated  # noqa: E402


@pytest.fixture
def device():
    return Device.select(KIND, 0)


def region_of(nbytes, offset):
    message = Message(elements_of("uint8").payload("x", BLOCK), nbytes, "t")
    return Region("input", message, message, offset=offset)


def blank(device, nbytes):
    return torch.zeros(nbytes, dtype=torch.uint8).to(device.torch_device)


def flip(memory, at):
    memory[at : at + 1].copy_(memory[at : at + 1].cpu() ^ 1)


@pytest.mark.parametrize("offset", [0, 1, 96, 111])
@pytest.mark.parametrize("nbytes", [BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 17, 3 * BLOCK - 1])
def test_it_fills_exactly_what_the_host_would_and_finds_a_bit_at_every_edge(device, offset, nbytes):
    accelerated, region, memory = Accelerated(device), region_of(nbytes, 32 + offset), blank(device, nbytes + 160)
    accelerated.fill(memory, [region])
    assert memory.cpu().numpy().tobytes() == bytes(32 + offset) + region.after.read(0, nbytes) + bytes(128 - offset)
    assert accelerated._doubted(memory, region) == []
    for position in (0, 127, BLOCK - 1, BLOCK, nbytes - 1):
        flip(memory, region.offset + position)
        assert accelerated._doubted(memory, region) == [position // BLOCK]
        flip(memory, region.offset + position)


def test_a_grid_smaller_than_the_buffer_loops(device, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_PROGRAMS", 3)
    accelerated, region, memory = Accelerated(device), region_of(11 * BLOCK, 0), blank(device, 11 * BLOCK)
    accelerated.fill(memory, [region])
    for block in (4, 5, 9):
        flip(memory, block * BLOCK + 77)
    assert sorted(d.start // BLOCK for d in accelerated.differences(memory, [region])) == [4, 5, 9]
    assert accelerated.trusted


@pytest.mark.parametrize("how", [Accelerated, transfer.Staged])
def test_a_whole_arena_is_as_the_host_would_make_it(device, how, monkeypatch):
    monkeypatch.setattr(transfer, "WINDOW", 2 * BLOCK)
    blueprint = Blueprint(Truth("t", parse_case("all_gather.single/float16/n=70001/offset=1"), 2), 0)
    memory, on_host, way = blank(device, blueprint.size), torch.zeros(blueprint.size, dtype=torch.uint8), how(device)
    way.fill(memory, blueprint.regions)
    transfer.InPlace().fill(on_host, blueprint.regions)
    assert memory.cpu().numpy().tobytes() == on_host.numpy().tobytes()
    flip(memory, 3)
    flip(on_host, 3)

    def found(way, memory):
        return sorted((d.region.offset, d.start, d.got) for d in way.differences(memory, blueprint.regions))

    assert found(way, memory) == found(transfer.InPlace(), on_host) != []


class Broken:
    """Takes the kernel's place. It never looks at the data, and may claim that all is well."""

    def __init__(self, claims):
        self.claims = claims

    def __getitem__(self, grid):
        def launch(memory, parcel, rotations, matched, blocks, nonce, check, **rest):
            if check and self.claims:
                nbytes = int(parcel[-8:].view(torch.int64))
                sizes = [min(BLOCK, nbytes - block * BLOCK) + nonce for block in range(blocks)]
                matched.copy_(torch.tensor(sizes, dtype=torch.int32))

        return launch


@pytest.mark.parametrize("claims", [True, False])
def test_a_kernel_that_does_nothing_cannot_pass_its_own_fill(device, monkeypatch, claims):
    assert Accelerated(device).proves_itself()
    monkeypatch.setattr(kernel, "sweep", Broken(claims))
    accelerated, region, memory = Accelerated(device), region_of(9 * BLOCK, 0), blank(device, 9 * BLOCK)
    accelerated.fill(memory, [region])
    assert sorted(d.start // BLOCK for d in accelerated.differences(memory, [region])) == list(range(9))
    assert not Accelerated(device).proves_itself()


def test_the_host_overrules_a_kernel_that_cries_wolf(device, monkeypatch):
    accelerated, region, memory = Accelerated(device), region_of(9 * BLOCK, 0), blank(device, 9 * BLOCK)
    accelerated.fill(memory, [region])
    monkeypatch.setattr(kernel, "sweep", Broken(claims=False))
    assert list(accelerated.differences(memory, [region])) == []
    assert not accelerated.trusted


def test_small_cases_never_load_it(device):
    arenas = Arenas(device)
    arenas.prepare(Blueprint(Truth("t", parse_case("all_reduce/float32/n=1000000/op=sum"), 2), 0))
    assert "_kernel" not in vars(arenas)


COMPILE = """
import re, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from collective_truth.oracle.tiles import BLOCK
from collective_truth.worker import kernel

pointers = {"memory": "*u8", "parcel": "*u8", "rotations": "*i32", "matched": "*i32"}
for target in (GPUTarget("hip", "gfx1100", 32), GPUTarget("hip", "gfx942", 64), GPUTarget("cuda", 90, 32)):
    for check in (False, True):
        fixed = {"check": check, "block_bytes": BLOCK, "line": kernel.LINE, "step": kernel.STEP}
        signature = {**pointers, "stride": "i64", "nonce": "i32"}
        aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
        source = ASTSource(kernel.sweep, signature | dict.fromkeys(fixed, "constexpr"), fixed, aligned)
        built = triton.compile(source, target, {"num_warps": kernel.WARPS}).asm
        amd, nvidia = ("load", "ld") if check else ("store", "st")
        wide = rf"(global|buffer)_{amd}_(b128|dwordx4)|{nvidia}\\.global\\S*\\.v4\\.b32"
        narrow = rf"((global|buffer)_{amd}_(b32|dword)|{nvidia}\\.global[.a-zA-Z]*\\.b32)\\s"
        code = built.get("amdgcn") or built["ptx"]
        print(target.arch, check, len(re.findall(wide, code)), len(re.findall(narrow, code)))
"""


def test_it_compiles_for_amd_and_nvidia_with_128_bit_accesses(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[0] for row in rows] == ["gfx1100"] * 2 + ["gfx942"] * 2 + ["90"] * 2, done.stderr
    # Only the block's rotation is a single word.
    assert all(int(wide) >= 4 and int(narrow) <= 1 for _, _, wide, narrow in rows), rows
