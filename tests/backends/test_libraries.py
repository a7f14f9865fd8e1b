"""What follows from the libraries' own source: their words, their devices, and the arms that aim at their paths."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from conftest import ROOT

from collective_truth import load
from collective_truth.analysis.effects import describe_effects
from collective_truth.analysis.result import ArmResult, Trial
from collective_truth.backends import BACKENDS, failure_reason
from collective_truth.conductor.choice import Stack
from collective_truth.machine.gpus import has_unlike_amd_gpus
from collective_truth.machine.software import probe
from collective_truth.memory.device import Device
from collective_truth.narrow.lab import Setup
from collective_truth.narrow.standalone import standalone_script
from collective_truth.plan.cases import PLAIN_GATHER
from collective_truth.plan.files import load_request
from collective_truth.plan.model import Arm
from collective_truth.plan.request import Request
from collective_truth.records.messages import Hello, Place
from collective_truth.routes import Opening
from collective_truth.routes.torch import TorchRoute
from collective_truth.upstream.mapping import DeviceMapping, map_start

NCCL, RCCL, FLAGCX = (BACKENDS[name] for name in ("nccl", "rccl", "flagcx"))
NO_ALGORITHM = "No algorithm/protocol available for function AllGather with datatype ncclInt8."
NO_FP8 = "FP8 reduction support begins with sm90 capable devices."
ILLEGAL_STATE = "HIP failure: 'the operation cannot be performed in the present state'"
NO_IOMMU = 'Missing "iommu=pt" from kernel command line'


def raised(code, last_error):
    name = code.title().replace(" ", "")
    return (
        f"NCCL error in: ProcessGroupNCCL.cpp:3780, {code} (run with NCCL_DEBUG=WARN for details), NCCL version 2.27.7"
        f"\nnccl{name}: It failed.\nLast error:\n{last_error}"
    )


def raised_since_2_15(code, last_error):
    return f"NCCL AllGather failed: {code} (run with NCCL_DEBUG=WARN for details) \nNCCL Last Error: {last_error}"


def warned(*messages):
    return "".join(f"\nhost:1:1 [0] enqueue.cc:9 NCCL WARN {message}\n" for message in messages)


@pytest.mark.parametrize("exception", [raised, raised_since_2_15])
@pytest.mark.parametrize(
    ("code", "warning"),
    [
        ("invalid usage", NO_ALGORITHM),
        ("invalid usage", f"Error : n{NO_ALGORITHM[1:]}"),
        ("internal error", "Error : no algorithm/protocol available"),
        ("invalid argument", NO_FP8),
    ],
)
def test_a_refusal_counts_for_its_own_call_and_not_for_a_later_failure(exception, code, warning):
    assert RCCL.refusal_in(exception(code, warning), warned(warning)) == warning
    assert RCCL.refusal_in(exception(code, warning), "") == warning
    assert RCCL.refusal_in(exception(code, warning), "host:1:1 [0] NCCL INFO group.cc:64 -> 5\n") is None
    assert RCCL.refusal_in(exception("unhandled cuda error", warning), "") is None
    assert RCCL.refusal_in(exception("remote process exited", warning), warned(warning)) is None


def test_only_real_refusals_are_known():
    assert NCCL.refusal_in("Unsupported tensor data type for NCCL", "") == "Unsupported tensor data type for NCCL"
    assert NCCL.refusal_in(raised("internal error", NO_ALGORITHM), warned(NO_ALGORITHM)) is None
    assert NCCL.refusal_in("PreMulSum factor type must match input data type", "") is None
    assert FLAGCX.refusal_in("flagcxInvalidUsage: It failed.", warned(NO_ALGORITHM)) == NO_ALGORITHM
    uneven = "ProcessGroupGloo::allgather: invalid tensor size"
    assert BACKENDS["gloo"].refusal_in(f"{uneven} at index 1 (expected (38), got (39))", "") == uneven
    assert BACKENDS["hccl"].refusal_in("Backend hccl does not support gather", "")


@pytest.mark.parametrize(
    "name", ["flagcx", "gloo-layouts", "gloo-numerics", "nccl-layouts", "nccl-one-rank", "nccl-standard"]
)
def test_every_recorded_refusal_is_still_known(name):
    result = load(ROOT / "logs" / name)
    reasons = {reason for trial in result.trials for reason in trial.unsupported}
    assert reasons and {BACKENDS[result.plan.backend].refusal_in(reason, "") for reason in reasons} == reasons


def test_a_failure_is_given_with_its_cause():
    failed, what = "unhandled cuda error", "ncclUnhandledCudaError: It failed."
    atomics = f"{what}\n{ILLEGAL_STATE}, which usually means that a GPU's slot lacks PCIe atomics"
    assert failure_reason(raised(failed, ILLEGAL_STATE), "") == atomics
    assert failure_reason(raised(failed, NO_IOMMU), f"host:3:3 [1] [FATAL ERROR]: {ILLEGAL_STATE}\n") == atomics
    assert failure_reason(raised(failed, NO_IOMMU), warned(NO_IOMMU)) == what
    assert failure_reason(raised(failed, NO_ALGORITHM), warned(NO_ALGORITHM)) == what
    assert (
        failure_reason(raised_since_2_15(failed, "Cuda failure 'out of memory'"), "")
        == f"NCCL AllGather failed: {failed}\nCuda failure 'out of memory'"
    )
    assert failure_reason("killed", warned("Failed to open a handle", NO_IOMMU)) == "killed\nFailed to open a handle"
    gloo = "RuntimeError: [/gloo/pair.cc:553] Connection closed by peer. This is typically caused by a crash. GLHF!"
    assert failure_reason(gloo, "") == "RuntimeError: Connection closed by peer."
    assert failure_reason("ValueError: no\nmore", "") == "ValueError: no"


def card(**properties):
    return SimpleNamespace(**{"is_integrated": 0, "uuid": "58580000-0000-0000-0000-000000000000", **properties})


@pytest.fixture
def rocm(monkeypatch):
    """Gives torch.cuda these devices. It counts none until it is initialised, and can neither allocate nor launch."""

    def install(*devices):
        counted, started = [], []
        runtime = SimpleNamespace(
            is_available=lambda: True,
            init=lambda: counted.append(True),
            device_count=lambda: len(devices) if counted else 0,
            get_device_properties=devices.__getitem__,
            set_device=lambda index: None,
        )
        monkeypatch.setattr(torch, "cuda", runtime)
        monkeypatch.setattr(torch.version, "hip", "7.2")
        monkeypatch.setattr(dist, "is_backend_available", lambda name: True)
        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        options = SimpleNamespace(Options=lambda: SimpleNamespace(lazy_init=False))
        monkeypatch.setattr(dist, "ProcessGroupNCCL", options, raising=False)

        def init_process_group(backend, device_id=None, pg_options=None, **place):
            index = int(os.environ["LOCAL_RANK"]) if device_id is None else device_id.index
            started.append((index, bool(pg_options and pg_options.lazy_init)))

        monkeypatch.setattr(dist, "init_process_group", init_process_group)
        monkeypatch.setattr(dist, "new_group", dist.new_group)  # so that it is put back
        monkeypatch.setattr(os, "environ", {**os.environ, "RANK": "0", "LOCAL_RANK": "0"})
        return started

    return install


def test_an_integrated_gpu_beside_cards_is_no_rank_and_the_fingerprint_says_so(rocm):
    rocm(card(), card(is_integrated=1), card(), card(is_integrated=1))
    found = probe(RCCL, [])
    assert [key for key in found.fingerprint if "left_out" in key] == ["device.1.left_out", "device.3.left_out"]
    for reverse, indexes in ((False, [0, 2, 0]), (True, [2, 0, 2])):
        assert [Device.select("cuda", rank, reverse).torch_device.index for rank in range(3)] == indexes
    members = [SimpleNamespace(node_name="a", hello=Hello("", Place(rank, 2, rank, 2, 0), "a")) for rank in range(2)]
    stack, cluster = Stack("rccl", "cuda", [found, found]), SimpleNamespace(members=members)
    assert stack.nodes(cluster, 2)[0].devices == [0, 2]
    assert stack.sharers(cluster, 2) == [1, 1]


def test_integrated_gpus_that_are_the_only_kind_are_tested(rocm):
    rocm(card(is_integrated=1), card(is_integrated=1))
    assert Device.select("cuda", 1).torch_device.index == 1
    assert probe(RCCL, []).indexes == [0, 1]


def test_devices_are_told_apart_without_a_uuid(rocm):
    rocm(card())
    assert probe(RCCL, []).identities == [""]  # or tasks that each see one card would seem to share it
    rocm(*[card(uuid="ab", pci_domain_id=0, pci_bus_id=3, pci_device_id=0)] * 2)
    assert len(set(probe(RCCL, []).identities)) == 2


@pytest.mark.parametrize("init", ["eager", "lazy"])
def test_a_trial_a_script_and_a_reproducer_start_on_the_same_device(rocm, init):
    started, lazy = rocm(card(), card(), card(is_integrated=1)), init == "lazy"
    device = Device.select("cuda", 0, reverse=True)
    TorchRoute(Opening(RCCL, None, 2, [0], [device], lazy))
    assert os.environ["LOCAL_RANK"] == "0"
    arm = Arm("a", 1, init=init, device_order="reversed")
    exec(standalone_script(Setup(PLAIN_GATHER, 2, ()), RCCL, arm, (), False).partition("\nassert")[0], {})
    os.environ["LOCAL_RANK"] = "0"
    map_start("nccl", lazy, DeviceMapping(device, print), print, lambda: None)
    dist.init_process_group("nccl")
    assert started == [(1, lazy)] * 3


@pytest.mark.parametrize(("second", "unlike"), [(110000, False), (100306, True)])
def test_unlike_gpus_show_in_sysfs(tmp_path, second, unlike):
    for number, target in enumerate((110000, second), 1):
        (node := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        (node / "properties").write_text(f"simd_count 4\nlocation_id {number << 8}\ngfx_target_version {target}\n")
    assert has_unlike_amd_gpus(tmp_path) == unlike


def arms_of(plan):
    request = load_request(plan, Request(unsafe=True))
    return {arm.name: arm for arm in request.resolve(plan, "cuda", 2).arms}


@pytest.mark.parametrize(("plan", "bypass"), [("nccl", "NCCL_NVLS_ENABLE"), ("rccl", "RCCL_DDA_ENABLE")])
def test_arms_set_all_that_their_aim_needs(plan, bypass):
    arms = arms_of(plan)
    assert arms["p2p"].env["NCCL_P2P_DISABLE"] == arms["shm"].env["NCCL_SHM_DISABLE"] == "0"
    assert arms["sockets"].env["NCCL_NET"] == "Socket"
    assert {arms[name].env[bypass] for name in ("channels-4", "p2p", "shm", "sockets")} == {"0"}
    assert arms["default"].env == {}
    for name in ("p2p", "shm", "sockets"):
        assert arms[f"reversed-{name}"] == replace(arms[name], name=f"reversed-{name}", device_order="reversed")


def via(transport):
    return f"NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {transport}/0\n"


def chose(algorithm, protocol):
    return f"NCCL INFO AllReduce: 64 Bytes -> Algo {algorithm} proto {protocol} channel{{Lo..Hi}}={{0..0}}\n"


def misses(backend, arm, log, unsupported=()):
    trial = Trial(arm.name, 0, "pass", observed=backend.read_log(log), unsupported=dict.fromkeys(unsupported, 1))
    describe_effects(backend, [result := ArmResult(arm, 1, [trial])])
    return [note.partition(", but ")[2] for note in result.notes if note.startswith("it asked for")]


@pytest.mark.parametrize(
    ("name", "hit", "miss", "instead"),
    [
        ("p2p", via("P2P"), via("SHM"), "only SHM was used, and not P2P"),
        ("shm", via("SHM"), via("NET/Socket"), "only NET/Socket was used, and not SHM"),
        ("sockets", via("NET/Socket"), via("NET/OFI"), "only NET/OFI was used, and not NET/Socket"),
        ("ll128-unsafe", chose("RING", "LL128"), chose("RING", "SIMPLE"), "SIMPLE was used for AllReduce"),
        ("protocol-LL", chose("RING", "LL"), chose("RING", "LL128"), "LL128 was used for AllReduce"),
        ("algorithm-Tree", chose("TREE", "LL"), chose("RING", "LL"), "RING was used for AllReduce"),
        ("channels-4", chose("RING", "LL"), chose("NVLS", "SIMPLE"), "NVLS was used, which has channels of its own"),
    ],
)
@pytest.mark.parametrize("backend", [NCCL, RCCL], ids=["nccl", "rccl"])
def test_an_arm_that_missed_its_aim_says_so(backend, name, hit, miss, instead):
    arm = arms_of(backend.name)[name]
    assert misses(backend, arm, hit) == []
    assert misses(backend, arm, miss) == [instead]


def test_a_refused_protocol_and_another_runner_are_misses_too():
    ll128 = arms_of("rccl")["ll128-unsafe"]
    assert misses(RCCL, ll128, via("SHM"), [NO_ALGORITHM]) == ["the library refused its collectives under it"]
    assert misses(FLAGCX, arms_of("flagcx")["host"], "FLAGCX INFO Intra-node topology: ") == ["the runner was homo"]


def test_only_flagcx_cannot_start_eagerly():
    assert [name for name, row in BACKENDS.items() if not row.can_start_eagerly] == ["flagcx"]
