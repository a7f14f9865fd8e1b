"""Digests and their comparison, on sums that torch really rounds. With no GPU, the kernel is interpreted."""

import os

import numpy as np
import pytest
import torch

from collective_truth.watcher.buffers import Buffer, copy_alike, element_of
from collective_truth.watcher.compare import compare, disagreement, rounding_bound, unpack
from collective_truth.watcher.digest import BLOCK, SUMMED, Weights
from collective_truth.watcher.groups import library_name
from collective_truth.watcher.wire import Signature

KIND = "cuda" if torch.cuda.is_available() else "cpu"
if KIND == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

WEIGHTS = Weights(b"tests")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def digest(tensor, slots=None, is_summed=True):
    return WEIGHTS.digest(tensor.data_ptr(), element_of(tensor.dtype), slots or [tensor.numel()], is_summed)


def judged(call, op, inputs, outputs):
    slot, dtype = (len(inputs[0]),), element_of(inputs[0].dtype).dtype
    sides = [[[] if each is None else [each] for each in pair] for pair in zip(inputs, outputs, strict=True)]
    signatures = [Signature(call, dtype, op, 0, slot * len(sent), slot * len(got), "") for sent, got in sides]
    payloads = [bytes(3) + b"".join(digest(each, None, bool(op)) for each in sent + got) for sent, got in sides]
    return compare(signatures, list(map(unpack, signatures, payloads)), WEIGHTS)


def faults(op, inputs, output):
    return [each.kind for each in judged("reduce", op, inputs, [output] + [None] * (len(inputs) - 1)).differences]


def flipped(tensor, at, bit):
    words = tensor.clone().view(WORDS[tensor.itemsize])
    for each in at:
        words[each] ^= torch.ones((), dtype=words.dtype) << bit
    return words.view(tensor.dtype)


def any_bits(dtype, count):
    return torch.randint(-128, 128, [count * dtype.itemsize], dtype=torch.int8).view(dtype)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_any_bit_of_moved_data(dtype):
    sent = any_bits(dtype, BLOCK + 5)
    assert not judged("broadcast", None, [sent, None], [None, sent.clone()]).differences
    for bit in range(8 * dtype.itemsize):
        for at, blocks in (([bit], [0]), ([BLOCK + 4], [1]), ([7, 1031], [0]), (range(64), [0])):
            (found,) = judged("broadcast", None, [sent, None], [None, flipped(sent, at, bit)]).differences
            assert (found.ranks, found.sources, found.blocks) == ([1], (0,), blocks)
    assert judged("broadcast", None, [sent, None], [None, sent.roll(1024)]).differences


@pytest.mark.parametrize("dtype", INTEGERS)
def test_any_bit_of_an_integer_sum_even_where_it_wraps(dtype):
    for inputs in ([any_bits(dtype, 3000) for _ in range(3)], list(torch.randint(0, 9, (3, 3000), dtype=dtype))):
        right = sum(inputs)
        assert faults("sum", inputs, right) == []
        assert all(faults("sum", inputs, flipped(right, [9], bit)) for bit in range(8 * dtype.itemsize))
    assert faults("sum", inputs, flipped(right, [9, 10], 8 * dtype.itemsize - 1))


def awkward(dtype, ranks, count):
    form, normal = torch.finfo(dtype), torch.randn(ranks, count, dtype=torch.float64)
    yield normal
    yield normal.abs() + 1
    yield normal * (4 * torch.randn(ranks, count)).exp()
    yield normal * form.tiny
    yield normal * form.tiny * form.eps * 4
    yield normal.clamp(-2, 2) * (form.max / 2)
    yield torch.cat([normal[:1], -normal[:1] * (1 + form.eps), normal[2:] * form.eps])
    yield torch.cat([torch.ones(1, count), torch.full((ranks - 1, count), form.eps * 0.499)])  # all are lost


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("ranks", "count"), [(2, 1), (3, 7), (3, BLOCK + 9), (8, 90), (64, 2000)])
def test_no_order_of_addition_is_a_false_alarm(dtype, ranks, count):
    for values in awkward(dtype, ranks, count):
        inputs = list(values.to(dtype))
        wide = torch.stack(inputs).double().sum(0)
        for total in (sum(inputs), sum(reversed(inputs)), sum(inputs[::2]) + sum(inputs[1::2]), wide.to(dtype)):
            assert faults("sum", inputs, total) == faults("avg", inputs, total / ranks) == []
        assert faults("avg", inputs, sum(each * torch.tensor(1 / ranks, dtype=dtype) for each in inputs)) == []
        assert faults("max", inputs, torch.stack(inputs).amax(0)) == []


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_error_beyond_the_stated_bound_is_caught(dtype):
    inputs = list(torch.randn(2, 4 * BLOCK).to(dtype))
    right, norm = sum(inputs), sum(float(each[:BLOCK].double().norm()) for each in inputs)
    off = right.clone()
    off[5] += 2.1 * max(rounding_bound(element_of(dtype).dtype, "sum", 2), 1e-8) * norm
    for wrong in (off, right * 0, inputs[0], right.roll(1), right / 2):
        assert faults("sum", inputs, wrong) == ["wrong-sum"]


def test_a_lost_block_is_not_left_to_chance():
    for _ in range(30):
        inputs = list(torch.randn(3, 4000).bfloat16())
        assert faults("sum", inputs, torch.zeros_like(inputs[0])) and faults("sum", inputs, inputs[0] + inputs[1])
    assert all(faults("sum", list(torch.ones(2, count)), torch.zeros(count)) for count in range(1, 300))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_sum_is_checked_in_full_only_where_a_lost_share_is_caught(dtype):
    outcomes = []
    for ranks in (2, 3, 4, 5, 8, 16, 64):
        for quiet in (1, 0.3, 0.05):
            inputs = list(torch.randn(ranks, 5000).to(dtype))
            inputs[0] *= quiet
            is_full = judged("all_reduce", "sum", inputs, [sum(inputs)] * ranks).gap is None
            outcomes.append(is_full)
            assert not is_full or faults("sum", inputs, sum(inputs[1:])), (ranks, quiet)
    assert outcomes[0] and all(outcomes) == (dtype.itemsize > 2)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
@pytest.mark.parametrize(("op", "reduction"), [("min", torch.amin), ("max", torch.amax)])
def test_a_small_minimum_or_maximum_is_checked_exactly(dtype, op, reduction):
    for count in (1, 5, 8):
        values = torch.randn(3, count).to(dtype) if dtype in FLOATS else any_bits(dtype, 3 * count).view(3, count)
        inputs, right = list(values), reduction(values, 0)
        found = judged("all_reduce", op, inputs, [right] * 3)
        assert (found.differences, found.gap) == ([], None)
        assert all(faults(op, inputs, flipped(right, [count - 1], bit)) for bit in range(8 * dtype.itemsize))
    assert judged("all_reduce", op, list(torch.ones(2, 9, dtype=dtype)), list(torch.ones(2, 9, dtype=dtype))).gap


def test_where_a_nan_came_from():
    inputs, poisoned = list(torch.ones(3, BLOCK + 1)), torch.full([BLOCK + 1], 3.0)
    poisoned[0] = torch.nan
    assert faults("sum", inputs, poisoned) == faults("max", inputs, poisoned) == ["nan"]
    inputs[2][0] = torch.nan
    found = judged("all_reduce", "sum", inputs, [poisoned] * 3)
    assert (found.differences, found.nonfinite) == ([], {"NaN": [2]})
    assert faults("sum", inputs, poisoned.nan_to_num(3)) == ["wrong-sum"]
    poisoned[-1] = torch.nan  # in a block where none went in
    assert faults("sum", inputs, poisoned) == ["nan"]
    large = list(torch.full((2, 4), 60_000, dtype=torch.float16))
    assert judged("all_reduce", "sum", large, [sum(large)] * 2).nonfinite == {"overflow": [0, 1]}


def test_who_differs_in_an_all_reduce():
    inputs = list(torch.randn(3, 100))
    right = sum(inputs)
    slight, gross = flipped(right, [3], 0), flipped(right, [3], 31)

    def blamed(*outputs):
        return [(each.kind, each.ranks) for each in judged("all_reduce", "sum", inputs, outputs).differences]

    assert blamed(right, right, slight) == [("ranks-differ", [2])]
    assert blamed(gross, gross, right) == [("wrong-sum", [0, 1])]
    assert blamed(right, slight, flipped(right, [4], 0)) == [("ranks-differ", [0, 1, 2])]


def test_a_sum_that_cannot_be_checked_says_so():
    inputs = list(torch.randn(200, 9).bfloat16())
    for op in ("sum", "product"):
        assert judged("reduce", op, inputs, [inputs[0]] + [None] * 199).is_empty


def test_disagreements():
    own = Signature("all_gather.list", "float32", None, None, (4,), (4, 4), "a.py:1")
    assert disagreement((own, own._replace(call="all_gather.single", site="b.py:2"))) is None
    assert disagreement((own, None)) is None
    changes = {
        "collective": {"call": "gather"},
        "dtype": {"dtype": "int32"},
        "size": {"sent": (5,)},
        "root": {"root": 1},
    }
    assert all(disagreement((own, own._replace(**change))) == what for what, change in changes.items())


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS[1:]])
def test_the_kernel_agrees_with_the_host(dtype):
    triton = pytest.importorskip("triton")
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 2) and KIND == "cpu":
        pytest.skip("this interpreter cannot take an address for a pointer")
    from collective_truth.watcher.device import DeviceDigests

    slots = [BLOCK + 3, 0, 5, 5, BLOCK + 1008]
    values = torch.randn(sum(slots)).to(dtype) if dtype in FLOATS else any_bits(dtype, sum(slots))
    if dtype in FLOATS:
        values[BLOCK + 4], values[BLOCK + 9] = torch.nan, -torch.inf
    there = values.to(KIND)
    promised = DeviceDigests(there.device, WEIGHTS).digest(there.data_ptr(), element_of(dtype), slots)
    there.cpu()
    got, truth = (np.frombuffer(rows, SUMMED) for rows in (promised.arrived(), digest(values, slots)))
    assert got["bits"].tolist() == truth["bits"].tolist()
    np.testing.assert_allclose(got["squares"], truth["squares"], 1e-12)
    numbers = ~np.isnan(truth["squares"])
    assert got["peak"][numbers].tolist() == truth["peak"][numbers].tolist()
    if dtype in FLOATS:
        np.testing.assert_allclose(got["totals"], truth["totals"], atol=1e-9)
    else:
        assert got["totals"].tobytes() == truth["totals"].tobytes()
    assert promised._replace(first=promised.first + 1).arrived() is None


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64])
def test_a_copy_for_twice_keeps_the_alignment_and_the_strides(dtype):
    memory = torch.arange(120).to(dtype)
    for original in (memory, memory[1:], memory[3:].view(9, 13).t(), memory[5::3], memory[:0]):
        copy = copy_alike(original)
        assert torch.equal(copy, original) and copy.stride() == original.stride()
        assert copy.data_ptr() % 16 == original.data_ptr() % 16 or not len(original)
        assert copy.untyped_storage().data_ptr() != memory.data_ptr()


def test_a_buffer_gives_its_tensor_only_while_the_memory_is_the_same():
    def repoint(tensor):
        tensor.data = torch.ones(100)

    for change in (repoint, lambda tensor: tensor.untyped_storage().resize_(8), lambda tensor: tensor.resize_(3)):
        buffer = Buffer(tensor := torch.ones(100), (100,))
        assert buffer.tensor() is tensor
        change(tensor)
        assert buffer.tensor() is None
    for slots in ((50, 51), (101, -1)):
        with pytest.raises(ValueError, match="do not fit"):
            Buffer(torch.ones(100), slots)


def test_every_name_of_torchs_nccl_backends_means_nccl(monkeypatch):
    assert {library_name(name) for name in ("nccl", "nccl2", "nccl-lazy")} == {"rccl" if torch.version.hip else "nccl"}
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert (library_name("nccl2"), library_name("GLOO")) == ("rccl", "gloo")
