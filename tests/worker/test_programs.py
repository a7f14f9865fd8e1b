"""Streams and graphs, which a CPU lacks: on a model of a device whose queued work runs only when it must."""

import pytest
from conftest import plugin

from collective_truth.analysis.summaries import case_outcomes

DEVICE = """
import contextlib, types, collective_truth, torch.distributed as dist
from collective_truth.memory.device import Device

queue, state = [], types.SimpleNamespace(on_side_stream=False, capture=None)

def enqueue(work):
    if state.capture is not None:
        state.capture.append(work)
    elif state.on_side_stream:
        queue.append(work)
    else:
        work()

@contextlib.contextmanager
def during(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    yield
    setattr(state, name, before)

def new_graph(self):
    captured = []
    graph = types.SimpleNamespace(replay=lambda: [enqueue(work) for work in captured], reset=captured.clear)
    return graph, during("capture", captured)

Device.has_streams = Device.has_graphs = True
Device.on_stream = lambda self, number: during("on_side_stream", True)
Device.new_graph, Device.is_capturing = new_graph, lambda self: state.capture is not None
Device.copy = lambda self, target, source: enqueue(lambda: target.copy_(source))
Device.keep_busy = Device.start_load = lambda self: None
Device.mark = lambda self: self.synchronize
Device.synchronize = lambda self: [queue.pop(0)() for _ in list(queue)]

def right(tensor, **options):
    enqueue(lambda: dist.all_reduce(tensor, **options))

def ignores_the_stream(tensor, **options):
    (dist.all_reduce if state.on_side_stream else right)(tensor, **options)

def captures_its_input(tensor, **options):
    frozen = tensor.clone() if state.capture is not None else tensor
    enqueue(lambda: dist.all_reduce(tensor.copy_(frozen), **options))
"""
CASES = {mode: f"all_reduce/float32/n=64/op=sum/mode={mode}" for mode in ("reused", "side_stream", "graph")}
PLAIN = "all_reduce/float32/n=64/op=sum"


@pytest.mark.parametrize(
    ("library", "wrong"), [("right", None), ("ignores_the_stream", "side_stream"), ("captures_its_input", "graph")]
)
def test_each_mode_finds_its_own_fault_and_no_other(sweep, tmp_path, library, wrong):
    imports = plugin(tmp_path, f"{DEVICE}\ncollective_truth.override('all_reduce', {library})")
    result = sweep(cases=(PLAIN, *CASES.values()), imports=imports)
    expected = {case: "wrong" if mode == wrong else "pass" for mode, case in CASES.items()}
    assert case_outcomes(result) == {PLAIN: "pass", **expected}
    assert (result.verdict, result.doubts) == ("corrupt" if wrong else "clean", [])


def test_a_device_without_them_skips_those_modes(sweep):
    assert list(case_outcomes(sweep(cases=tuple(CASES.values()))).values()) == ["pass", "skipped", "skipped"]
