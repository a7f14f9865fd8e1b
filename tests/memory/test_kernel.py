"""The real kernel against the host oracle: on a GPU where there is one, else in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from collective_truth.memory import buffers, transfer
from collective_truth.memory.buffers import Memory
from collective_truth.memory.device import Device
from collective_truth.oracle.blueprint import Blueprint, Region
from collective_truth.oracle.elements import elements_of
from collective_truth.oracle.tiles import BLOCK, Message
from collective_truth.oracle.truth import Truth
from collective_truth.plan.cases import parse_case

KIND = "cuda" if torch.cuda.is_available() else "cpu"
if KIND == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton")

from collective_truth.memory import accelerated as accelerated_module  # noqa: E402
from collective_truth.memory import kernel  # noqa: E402
from collective_truth.memory.accelerated import Accelerated, _mismatched  # noqa: E402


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


def doubted(accelerated, memory, region):
    """The kernel's own opinion, without the host's."""
    counts, nonce = accelerated._start_check(memory, [region])
    accelerated._device.synchronize()
    return _mismatched(region, counts[0], nonce, 0)


@pytest.mark.parametrize("offset", [0, 1, 96, 111])
@pytest.mark.parametrize("nbytes", [BLOCK + 1, 2 * BLOCK, 2 * BLOCK + 17, 3 * BLOCK - 1])
def test_it_fills_exactly_what_the_host_would_and_finds_a_bit_at_every_edge(device, offset, nbytes):
    accelerated, region, memory = Accelerated(device), region_of(nbytes, 32 + offset), blank(device, nbytes + 160)
    accelerated.fill(memory, [region])
    assert memory.cpu().numpy().tobytes() == bytes(32 + offset) + region.after.read(0, nbytes) + bytes(128 - offset)
    assert accelerated.confirms_fill(memory, [region])
    for position in (0, 127, BLOCK - 1, BLOCK, nbytes - 1):
        flip(memory, region.offset + position)
        assert doubted(accelerated, memory, region) == [position // BLOCK]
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
def test_a_whole_buffer_is_as_the_host_would_make_it(device, how, monkeypatch):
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
        def launch(memory, tiles, rotations, matched, blocks, nonce, check, **rest):
            if check and self.claims:
                nbytes = int(tiles[-8:].view(torch.int64))
                sizes = [min(BLOCK, nbytes - block * BLOCK) + nonce for block in range(blocks)]
                matched.copy_(torch.tensor(sizes, dtype=torch.int32))

        return launch


@pytest.mark.parametrize("claims", [True, False])
def test_a_kernel_that_does_nothing_cannot_pass_its_own_fill(device, monkeypatch, claims):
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
    allocator = Memory(device)
    prepare(allocator, Blueprint(Truth("t", parse_case("all_reduce/float32/n=1000000/op=sum"), 2), 0))
    assert "_kernel" not in vars(allocator)
    assert (allocator.kernel_used, allocator.kernel_distrust) == (False, None)


SOURCE = Path(kernel.__file__).read_text()


@pytest.fixture
def mutate(monkeypatch, tmp_path):
    """Puts a copy of the kernel, with one piece of its source replaced, in its place."""

    def mutate(old, new):
        assert SOURCE.count(old) == 1
        (path := tmp_path / "mutant.py").write_text(SOURCE.replace(old, new))
        spec = importlib.util.spec_from_file_location("mutant", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(kernel, "sweep", module.sweep)

    return mutate


GOT = "tl.load(place, mask=inside)"
WORDS, EDGES = f"{GOT} == truth", "tl.load(edge, mask=at_edge) == edge_truth"
STORE, TRUTH = "tl.store(place, truth, mask=inside)", "tl.load(tile_words + source)"
COUNT = "4 * tl.sum(same)"


def words_also_match(condition):
    return WORDS, f"({WORDS}) | ({condition})"


def edges_also_match(condition):
    return EDGES, f"({EDGES}) | ({condition})"


MUTANTS = {
    "through float32": (WORDS, f"{GOT}.to(tl.float32) == truth.to(tl.float32)"),
    "signed zeros": words_also_match(f"(({GOT} | truth) << 1) == 0"),
    "denormals": words_also_match(f"((({GOT} | truth) >> 23) == 0) & (truth != 0)"),
    "NaNs": words_also_match(f"(({GOT} & truth) >> 22) == -1"),
    "one bit of one lane": words_also_match(f"(word == 8191) & (({GOT} ^ truth) == 1 << 19)"),
    "a step counted twice": ("word = first + tl.arange(0, step)", "word = first * (not check) + tl.arange(0, step)"),
    "a lane counted twice": (COUNT, "4 * tl.sum(same * (1 + (tl.arange(0, step) == 6) - (tl.arange(0, step) == 7)))"),
    "a tolerance": (COUNT, "4 * tl.where(tl.sum(same) == 8191, 8192, tl.sum(same))"),
    "one bit of the head": edges_also_match("(lane == 126) & ((tl.load(edge, mask=at_edge) ^ edge_truth) == 64)"),
    "the last lane of the tail": edges_also_match("lane == 141"),
    "a later region": words_also_match("region == 1"),
    "a program's later blocks": words_also_match("block >= tl.num_programs(0)"),
    "a word left unfilled": (STORE, "tl.store(place, truth, mask=inside & (word != 5000))"),
    "a fill past the end": ("edge_truth, mask=at_edge)", "edge_truth, mask=byte <= length)"),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutated_kernel_fails_its_proof(device, mutate, name):
    mutate(*MUTANTS[name])
    accelerated = Accelerated(device)
    assert not accelerated.proves_itself()
    assert accelerated.distrust.startswith("it failed its proof")  # and not merely failed to compile


@pytest.fixture
def allocator(device, monkeypatch):
    monkeypatch.setattr(buffers, "KERNEL_THRESHOLD", BLOCK)
    monkeypatch.setattr(buffers, "KERNEL_DEVICES", (KIND,))
    # Recycled memory may already hold the very bytes that a bad fill leaves out.
    monkeypatch.setattr(Memory, "allocate", lambda self, nbytes: blank(device, nbytes))
    return Memory(device)


@pytest.fixture
def unproven(allocator, monkeypatch):
    """For faults that no proof could show, since they come only later or at other sizes."""
    monkeypatch.setattr(Accelerated, "proves_itself", lambda self: True)
    monkeypatch.setattr(accelerated_module, "_sampled", lambda region: [0])  # so that no luck finds them
    return allocator


def gather(rank=0):
    return Blueprint(Truth("t", parse_case("all_gather.single/float32/n=50001/offset=1"), 2), rank)


def prepare(allocator, blueprint):
    return allocator.prepare(blueprint.regions, blueprint.size)


def is_as_the_host_fills(made):
    on_host = torch.zeros(len(made.memory), dtype=torch.uint8)
    transfer.InPlace().fill(on_host, made.regions)
    return torch.equal(made.memory.cpu(), on_host)


def after_a_call_that_flips(made, *blocks):
    """What is found when the result is right but for a bit in these blocks of its first slot."""
    received = [region for region in made.regions if region.role == "output"]
    transfer.Staged(Device.select(KIND, 0)).fill(made.memory, [replace(r, before=r.after) for r in received])
    for block in blocks:
        flip(made.memory, received[0].offset + block * BLOCK + 999)
    return sorted(d.start // BLOCK for d in made.differences())


def test_the_real_kernel_passes_its_proof_and_keeps_its_trust_over_a_finding(allocator):
    made = prepare(allocator, gather())
    assert is_as_the_host_fills(made)
    assert after_a_call_that_flips(made, 3) == [3]
    assert (allocator.kernel_used, allocator.kernel_distrust) == (True, None)


def assert_the_host_takes_over(allocator, reason):
    made = prepare(allocator, gather())
    assert is_as_the_host_fills(made)
    assert after_a_call_that_flips(made, 3) == [3]
    assert allocator.kernel_distrust.startswith(reason)
    assert not allocator.kernel_used


def test_the_host_takes_over_from_a_kernel_that_does_not_load(allocator, monkeypatch):
    monkeypatch.setitem(sys.modules, "collective_truth.memory.accelerated", None)
    assert_the_host_takes_over(allocator, "it failed to load")


def test_the_host_takes_over_from_a_kernel_that_does_not_compile(allocator, mutate):
    mutate(TRUTH, "tl.no_such_function(source)")
    assert_the_host_takes_over(allocator, "it failed to launch")


def test_the_host_takes_over_from_a_kernel_that_fails_its_proof(allocator, mutate):
    mutate(*MUTANTS["through float32"])
    assert_the_host_takes_over(allocator, "it failed its proof")


BAD_FILLS = {
    "a bit of the input": (STORE, "tl.store(place, truth ^ ((region == 0) & (block == 3) & (word == 9)), mask=inside)"),
    "a block left unpoisoned": (STORE, f"if (region != 1) | (block != 3): {STORE}"),
    "the last byte": ("edge_truth, mask=at_edge)", "edge_truth ^ (byte + 1 == length).to(tl.uint8), mask=at_edge)"),
    "a block that the check gets wrong alike": (TRUTH, f"{TRUTH} ^ (block == 3).to(tl.int32)"),
    "a rotation that the check gets wrong alike": (
        TRUTH,
        f"{TRUTH} ^ (turn == {gather().received[0].before.rotations[3] // 16}).to(tl.int32)",
    ),
}


@pytest.mark.parametrize("name", BAD_FILLS)
def test_a_bad_fill_never_reaches_the_library(unproven, mutate, name):
    mutate(*BAD_FILLS[name])
    assert_the_host_takes_over(unproven, "it filled wrongly")


def test_a_guard_damaged_while_filling_never_reaches_the_library(unproven, monkeypatch):
    fill = Accelerated.fill
    monkeypatch.setattr(Accelerated, "fill", lambda self, memory, rest: (fill(self, memory, rest), flip(memory, 3)))
    assert_the_host_takes_over(unproven, "it filled wrongly")


@pytest.mark.parametrize(
    ("mutation", "reason"),
    [
        # Blind in the first slot, and caught out only in the second.
        ((WORDS, f"(({WORDS}) | (region == 1)) & ((region != 2) | (block != 2))"), "it disagreed with the host"),
        ((TRUTH, "tl.no_such_function(source)"), "it failed to launch"),
    ],
)
def test_when_trust_is_lost_midway_the_host_checks_every_open_buffer_in_full(unproven, mutate, mutation, reason):
    first, second = prepare(unproven, gather()), prepare(unproven, gather(1))
    mutate(*mutation)
    assert after_a_call_that_flips(first, 3, 4) == [3, 4]
    assert after_a_call_that_flips(second, 0, 2) == [0, 2]
    assert unproven.kernel_used
    assert unproven.kernel_distrust.startswith(reason)
    assert not isinstance(unproven.transfer_for(1 << 30), Accelerated)


def test_a_variant_that_the_proof_did_not_run_is_not_believed(allocator, monkeypatch):
    assert isinstance(allocator.transfer_for(BLOCK), Accelerated)
    real = kernel.sweep

    class Recompiled:
        def __getitem__(self, grid):
            return lambda *arguments, **options: (real[grid](*arguments, **options), "another variant")

    monkeypatch.setattr(kernel, "sweep", Recompiled())
    assert_the_host_takes_over(allocator, "Triton compiled a variant")


COMPILE = """
import re, torch, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from collective_truth.oracle.blueprint import Region
from collective_truth.oracle.tiles import BLOCK, Message
from collective_truth.memory import kernel
from collective_truth.memory.accelerated import Accelerated
from collective_truth.memory.device import Device

class Recorder:
    def __getitem__(self, grid):
        return lambda *arguments, **options: launches.append((arguments, options))

sweep, kernel.sweep, launches, device = kernel.sweep, Recorder(), [], Device.select("cpu", 0)
for nbytes in (BLOCK + 1, 16 * BLOCK, 17 * BLOCK, 2**31 + 5):  # never touched, so it takes no memory
    message, memory = Message(bytes(BLOCK), nbytes), device.allocate(nbytes)
    regions = [Region("input", message, message)]
    Accelerated(device).fill(memory, regions)
    Accelerated(device)._start_check(memory, regions)
    Accelerated(device)._start_check(memory, regions, skip=1)

for target in (GPUTarget("hip", "gfx1100", 32), GPUTarget("hip", "gfx942", 64), GPUTarget("cuda", 90, 32)):
    backend = make_backend(target)
    bind = create_function_from_signature(sweep.signature, sweep.params, backend)
    for check in (False, True):
        bound = [bind(*arguments, **options) for arguments, options in launches if options["check"] == check]
        variants = {str(specialization) for _, specialization, _ in bound}
        assert len(variants) == 1, variants
        _, signature, fixed, attributes = sweep._pack_args(backend, {}, *bound[-1])
        built = triton.compile(ASTSource(sweep, signature, fixed, attributes), target, {"num_warps": kernel.WARPS}).asm
        amd, nvidia = ("load", "ld") if check else ("store", "st")
        wide = rf"(global|buffer)_{amd}_(b128|dwordx4)|{nvidia}\\.global\\S*\\.v4\\.b32"
        narrow = rf"((global|buffer)_{amd}_(b32|dword)|{nvidia}\\.global[.a-zA-Z]*\\.b32)\\s"
        code = built.get("amdgcn") or built["ptx"]
        print(target.arch, check, len(re.findall(wide, code)), len(re.findall(narrow, code)))
"""


def test_every_size_runs_one_variant_which_compiles_for_amd_and_nvidia_with_128_bit_accesses(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[0] for row in rows] == ["gfx1100"] * 2 + ["gfx942"] * 2 + ["90"] * 2, done.stderr
    # Only the block's rotation is a single word.
    assert all(int(wide) >= 4 and int(narrow) <= 1 for _, _, wide, narrow in rows), rows


def test_the_producer_kernel_is_used_only_if_it_copies_rightly(device, monkeypatch):
    from collective_truth.memory import producer

    real = producer._copy
    with monkeypatch.context() as patch:
        patch.setattr(producer, "_copy", lambda target, source, early: real(target[:-256], source[:-256], early))
        producer.install(device)
    assert device.copy_kernel is None
    producer.install(device)
    assert device.copy_kernel is real
    source, target = torch.arange(512, dtype=torch.int32).view(torch.uint8), blank(device, 2048)
    device.copy_early(target, source.to(device.torch_device))
    assert torch.equal(target.cpu(), source)
