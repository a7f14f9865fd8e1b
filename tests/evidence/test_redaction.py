"""What is replaced in text, and what must not be."""

import json
import re

import pytest

from collective_truth.backends.nccl_log import read_nccl_log
from collective_truth.evidence.bundle import Redactor
from collective_truth.evidence.names import Names
from collective_truth.evidence.sources import Folder


def redact(folder, log, nodes):
    (folder / "ranks").mkdir()
    (folder / "ranks/0000.log").write_bytes(log)
    (folder / "plan.json").write_text("{}")
    (folder / "run.jsonl").write_text(json.dumps({"nodes": nodes}))
    sources = [Folder(folder)]
    return b"".join(Redactor(sources).file("ranks/0000.log", sources))


def names():
    people = [("user", "alice"), ("user", "root")]
    hosts = [("host", host) for host in ("gpu-1.corp.example", "gpu-10", "vm", "gloo", "pass")]
    return Names([*hosts, *people, ("name", "test")], homes=["/root"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu-1.corp.example, gpu-1, gpu-10 and gpu-100", "host-1, host-1, host-2 and gpu-100"),
        ("cannot reach gpu-10.dc2.corp.example.", "cannot reach host-2."),
        ("vm:12:12 [0] NCCL INFO donevm:13:13 [1] x", "host-3:12:12 [0] NCCL INFO donehost-3:13:13 [1] x"),
        ("\x1b[0mvm is up", "\x1b[0mhost-3 is up"),
        ("gloo:12:12 [0] root@gloo tcp://pass:29500", "host-4:12:12 [0] user-2@host-4 tcp://host-5:29500"),
        ("/scratch/alice_runs alice.log USER=root", "/scratch/user-1_runs user-1.log USER=user-2"),
        ("/root/a /home/alice/b -I/nfs/home/bob/c", "<home>/a <home-of-user-1>/b -I<home-of-user-3>/c"),
        ("a test", "a name-1"),
        ("eth0:10.1.2.3<0> [10.1.2.4]:80 10.1.2.3.", "eth0:<ipv4-1><0> [<ipv4-2>]:80 <ipv4-1>."),
        ("mlx5_0/192.168.0.7 tcp://8.8.4.4/", "mlx5_0/<ipv4-1> tcp://<ipv4-2>/"),
        ("lo:127.0.0.1<0> [::1]:80", "lo:<loopback-2><0> [<loopback-1>]:80"),
        ("ib0:fe80::1%ib0<0> FE80:0:0:0:0:0:0:1: down", "ib0:<ipv6-1>%ib0<0> <ipv6-1>: down"),
        ("2001:db8::7:29500 [::ffff:10.1.2.3]", "<ipv6-1>:29500 [::ffff:<ipv4-1>]"),
        ("0000:0000:0000:0000:0000:ffff:0a01:0203 10.1.2.3", "<ipv4-1> <ipv4-1>"),
        ("0a:1b:2c:3d:4e:5f 0A-1B-2C-3D-4E-5F enx0a1b2c3d4e5f", "<mac-1> <mac-1> enx<mac-1>"),
        ("GPU-0a1b2c3d-1111-2222-3333-444455556666", "GPU-<uuid-1>"),
    ],
)
def test_is_replaced(text, expected):
    assert names()(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "broadcast/float32/n=4/root=0 root 0 /rootfs chroot/root",
        "gloo::EnforceNotMet in third_party/gloo/gloo/transport/tcp/pair.cc:598, trials pass",
        "nvml kvm vm_area VM malice",
        "NCCL version 2.28.9+cuda13.0, HIP version : 6.4.43.1, 96.00.74.00.01, v1.2.3.4, 2.1.0.1+git",
        "libcublas.so.12.8.4.1 cublas-12.8.4.1 /opt/cuda/12.8.0.1/lib curand==10.3.9.90",
        "c10::Error c10d::add() std::vector<int>::end a::1 0000:c1:00.0 12:30:45 2027-01-02T04:18:30Z",
        "listening on 0.0.0.0",
    ],
)
def test_is_kept(text):
    assert names()(text) == text


@pytest.mark.parametrize("host", ["vm", "ai", "gloo", "pass", "Socket", "coll", "via", "NCCL", "4", "n1.corp.example"])
def test_a_log_reads_the_same_whatever_its_host_is_called(tmp_path, host):
    messages = [
        "Bootstrap: Using eth0:10.1.2.3<0>",
        "NCCL version 2.28.9+cuda13.0",
        "4 coll channels, 4 collnet channels",
        "Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0",
        "AllGather: 4 Bytes -> Algo RING proto LL channel{Lo..Hi}={0..0}",
    ]
    log = "".join(f"{host.partition('.')[0]}:71:71 [0] NCCL INFO {message}\n" for message in messages)
    redacted = redact(tmp_path, log.encode(), [{"name": host}]).decode()
    assert read_nccl_log(redacted) == read_nccl_log(log)
    assert re.findall(r"(?m)^(.*?):71:71", redacted) == ["host-1"] * len(messages)


def test_a_host_seen_only_in_a_log_is_replaced_and_odd_bytes_are_kept(tmp_path):
    log = b"zeus7:1:1 [0] NCCL WARN \xff zeus7 lost ip-10-0-0-9\n"
    redacted = redact(tmp_path, log, [])
    assert re.fullmatch(rb"(host-\d):1:1 \[0\] NCCL WARN \xff \1 lost host-\d\n", redacted)
