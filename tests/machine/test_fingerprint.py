"""Fingerprints, on a sysfs tree and vendor tools that the tests build."""

import hashlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from collective_truth.backends import BACKENDS
from collective_truth.machine import facts as probe
from collective_truth.machine.compare import compare, describe_groups, group_alike
from collective_truth.machine.host import host_fingerprint, library_hash
from collective_truth.machine.settings import inherited_settings
from collective_truth.machine.software import flaggems_state, loaded_libraries, torch_fingerprint


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def add_card(root, bus, vendor, driver, slot_width=16, **files):
    slot = root / "sys/devices/pci0000:00" / f"slot-of-{bus}"
    write(slot, {"max_link_speed": "32.0 GT/s PCIe", "max_link_width": slot_width})
    card = {"class": "0x030000", "vendor": vendor, "device": "0x744c", "current_link_speed": "2.5 GT/s PCIe"}
    write(slot / bus, {**card, "max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16, **files})
    link(slot / bus / "driver", root / "sys/bus/pci/drivers" / driver)
    link(root / "sys/bus/pci/devices" / bus, slot / bus)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Installs a stand-in for a vendor tool. No other is on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def install(name, code):
        write(tmp_path / "bin", {name: f"#!{sys.executable}\n{code}"})
        (tmp_path / "bin" / name).chmod(0o755)

    return install


@pytest.fixture
def root(tmp_path, tools):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def radeons(root):
    write(
        root,
        {
            "etc/os-release": 'NAME=Test\nPRETTY_NAME="Test Linux 1"',
            "proc/cmdline": "root=UUID=SECRET ip=192.0.2.9 iommu=pt quiet amdgpu.noretry=1",
            "proc/cpuinfo": "model name\t: Test CPU\ncpu MHz\t: 1234.5\nflags\t: sse hypervisor",
            "proc/meminfo": "MemTotal:   65800000 kB\nMemFree: 12 kB",
            "proc/sys/kernel/osrelease": "6.8.0",
            ".dockerenv": "",
            "sys/module/amdgpu/version": "6.10.5",
            "sys/kernel/iommu_groups/4/type": "identity",
            "sys/class/kfd/kfd/topology/nodes/0/properties": "cpu_cores_count 8\nsimd_count 0",
        },
    )
    add_card(root, "0000:00:01.0", "0x1234", "bochs")
    for node, (bus, target, width, flags) in enumerate([(0x03, 110000, 16, 1), (0xC1, 90010, 4, 13)], start=1):
        files = {"vbios_version": "113-TEST", "mem_info_vram_total": 20 << 30, "serial_number": "SECRET"}
        add_card(root, f"0000:{bus:02x}:00.0", "0x1002", "amdgpu", width, **files)
        numbers = f"simd_count 168\ngfx_target_version {target}\nlocation_id {bus << 8}\ndomain 0\nsdma_fw_version 21"
        write(
            root / f"sys/class/kfd/kfd/topology/nodes/{node}",
            {
                "properties": f"{numbers}\nunique_id 987654321",
                "io_links/0/properties": f"type 2\nnode_to 0\nflags {flags}",
            },
        )
    link(root / "sys/bus/pci/devices/0000:03:00.0/iommu_group", root / "sys/kernel/iommu_groups/4")
    link(root / "sys/class/net/enxSECRET/device/driver", root / "sys/bus/pci/drivers/igb")
    return root


def test_two_radeons_from_sysfs_alone(radeons):
    fingerprint = host_fingerprint(radeons)
    expected = {
        "os.name": "Test Linux 1",
        "os.kernel": "6.8.0",
        "os.boot_options": "iommu=pt amdgpu.noretry=1",
        "platform.machine": "VM",
        "platform.container": "docker",
        "platform.iommu": "on",
        "cpu.model": "Test CPU",
        "memory.total": "63 GiB",
        "nic.drivers": "1 x igb",
        "gpu.count": "2",
        "gpu.0.architecture": "gfx1100",
        "gpu.0.memory": "20 GiB",
        "gpu.0.driver": "amdgpu 6.10.5",
        "gpu.0.firmware": "113-TEST",
        "gpu.0.sdma_firmware": "21",
        "gpu.0.pcie_link": "16 GT/s x16",
        "gpu.0.pcie_atomics": "yes",
        "gpu.0.iommu": "identity",
        "gpu.0.name": "unknown: amd-smi is not installed; rocm-smi is not installed",
        "gpu.1.bus": "0000:c1:00.0",
        "gpu.1.architecture": "gfx90a",
        "gpu.1.pcie_link": "16 GT/s x4",
        "gpu.1.pcie_atomics": "no",
    }
    assert {key: fingerprint[key] for key in expected} == expected
    assert not [word for word in ("SECRET", "192.0.2.9", "987654321", "1234.5") if word in json.dumps(fingerprint)]


AMD_CARD = {"asic": {"market_name": "Radeon Test", "asic_serial": "SECRET"}, "bus": {"bdf": "0000:C1:00.0"}}


@pytest.mark.parametrize(
    ("tool", "document"),
    [
        ("amd-smi", [AMD_CARD]),
        ("amd-smi", {"gpu_data": [AMD_CARD]}),
        ("rocm-smi", {"card0": {"PCI Bus": "0000:C1:00.0", "Card Series": "Radeon Test"}, "system": {}}),
    ],
)
def test_amd_tools_fill_the_gaps_by_bus_address(radeons, tools, tool, document):
    tools(tool, f"print('WARNING: low power'); print({json.dumps(document)!r})")
    fingerprint = host_fingerprint(radeons)
    assert fingerprint["gpu.1.name"] == "Radeon Test"
    assert probe.is_unknown(fingerprint["gpu.0.name"])
    assert "SECRET" not in json.dumps(fingerprint)


def test_nvidia_in_a_sandbox_without_sysfs(root, tools):
    write(root, {"dev/nvidiactl": ""})
    tools("nvidia-smi", "print('00000000:0A:00.0, Test GPU, 9.0, 580.1, [N/A], 81559')")
    fingerprint = host_fingerprint(root)
    facts = [fingerprint[f"gpu.0.{field}"] for field in ("bus", "architecture", "driver", "memory")]
    assert facts == ["0000:0a:00.0", "sm_90", "nvidia 580.1", "80 GiB"]
    assert probe.is_unknown(fingerprint["gpu.0.firmware"])


@pytest.mark.parametrize(
    ("code", "timeout", "reason"),
    [
        ("raise SystemExit(9)", 30, "exited with 9"),
        ("print('?')", 30, "no GPU"),
        ("import time; time.sleep(30)", 0.1, "no answer"),
    ],
)
def test_a_broken_tool_gives_its_reason(root, tools, monkeypatch, code, timeout, reason):
    monkeypatch.setattr(probe, "TOOL_TIMEOUT_S", timeout)
    add_card(root, "0000:01:00.0", "0x10de", "nvidia")
    tools("nvidia-smi", code)
    assert reason in host_fingerprint(root)["gpu.0.architecture"]


def test_unreadable_is_unknown_and_never_zero_or_absent(root):
    fingerprint = host_fingerprint(root)
    known = {key for key, value in fingerprint.items() if not probe.is_unknown(value)}
    assert known == {"host.name", "cpu.architecture", "limits.memlock"}
    assert set(fingerprint) <= set(host_fingerprint())


def test_this_machine_reads_the_same_twice():
    assert host_fingerprint() == host_fingerprint()


def test_library_hash(tmp_path):
    (tmp_path / "lib.so").write_bytes(b"code")
    assert library_hash(str(tmp_path / "lib.so")) == hashlib.sha256(b"code").hexdigest()
    assert library_hash(str(tmp_path / "gone.so")) == "unknown: gone.so: no such file or directory"


@pytest.mark.parametrize(
    ("name", "value", "recorded"),
    [
        ("NCCL_IB_PKEY", "1", "1"),
        ("GPU_FORCE_BLIT_COPY_SIZE", "0", "0"),
        ("HIP_VISIBLE_DEVICES", "1,0", "1,0"),
        ("LD_PRELOAD", "/opt/1.2.3.4/a.so:/opt/b.so", "/opt/1.2.3.4/a.so:/opt/b.so"),
        ("CUDA_VISIBLE_DEVICES", "GPU-0a1b2c3d-1111,1", "GPU-<withheld>,1"),
        ("NCCL_COMM_ID", "head:1234", "<withheld>"),
        ("NCCL_IB_ADDR_RANGE", "192.0.2.0/24,2001:db8::/64", "<withheld>/24,<withheld>/64"),
        ("NCCL_PLUGIN_API_KEY", "x", "<withheld>"),
        ("HSA_TOKEN", "x", "<withheld>"),
        ("GPU_CLOUD_ACCOUNT", "x", None),
        ("CUDA_HOME", "x", None),
        ("EDITOR", "x", None),
    ],
)
def test_inherited_variables(monkeypatch, name, value, recorded):
    monkeypatch.setenv(name, value)
    assert inherited_settings(BACKENDS["rccl"]).get(f"env.{name}") == recorded


def test_conf_files_of_the_backend_are_read(tmp_path, monkeypatch):
    conf = "#NCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_PROTO=Simple\nOTHER=1"
    write(tmp_path, {".rccl.conf": conf, ".nccl.conf": "NCCL_NET=IB", "named": "RCCL_MSCCL_ENABLE=0"})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "named"))
    settings = inherited_settings(BACKENDS["rccl"])
    assert {key: value for key, value in settings.items() if key.startswith(("conf.~", "conf.$"))} == {
        "conf.~/.rccl.conf.NCCL_PROTO": "LL",
        "conf.$NCCL_CONF_FILE.RCCL_MSCCL_ENABLE": "0",
    }


def test_software_stack_on_the_cpu():
    fingerprint = torch_fingerprint("cpu")
    assert fingerprint["torch.version"] == torch.__version__
    assert all(type(value) is str and value for value in fingerprint.values())
    assert [path.rpartition("/")[2] for path in loaded_libraries(r"libtorch_cpu\.so")] == ["libtorch_cpu.so"]


def test_a_vendor_device_gives_what_it_can(monkeypatch):
    assert probe.is_unknown(torch_fingerprint("acme")["device.count"])
    runtime = SimpleNamespace(
        device_count=lambda: 2,
        get_device_name=lambda index: "Acme One",
        can_device_access_peer=lambda index, peer: index == 0,
    )
    monkeypatch.setattr(torch, "acme", runtime, raising=False)
    fingerprint = torch_fingerprint("acme")
    assert [fingerprint[f"device.{key}"] for key in ("1.name", "0.peer_access", "1.peer_access")] == [
        "Acme One",
        "1",
        "none",
    ]
    assert fingerprint["device.0.memory"].startswith("unknown: AttributeError")


def test_flaggems_is_enabled_only_once_it_has_registered(monkeypatch):
    module = SimpleNamespace(current_work_registrar=None)
    monkeypatch.setitem(sys.modules, "flag_gems", module)
    assert flaggems_state().startswith("not enabled")
    module.current_work_registrar = object()
    assert flaggems_state().startswith("enabled")


def test_compare():
    a = {
        "os.kernel": "6",
        "cpu.model": "unknown: x",
        "gpu.count": "1",
        "gpu.0.name": "A",
        "env.NCCL_ALGO": "Ring",
        "new": "1",
    }
    b = {"os.kernel": "6", "cpu.model": "unknown: x", "gpu.count": "0"}
    comparison = compare(a, b)
    assert comparison.same == {"os.kernel": "6"}
    assert set(comparison.unknown) == {"cpu.model", "new"}
    assert comparison.differs == {
        "env.NCCL_ALGO": ("Ring", "not set"),
        "gpu.count": ("1", "0"),
        "gpu.0.name": ("A", "no such device"),
    }


def test_the_odd_node_is_named():
    nodes = {
        f"n{index}": {"host.name": f"n{index}", "gpu.0.bus": str(index), "library.hash": "aa", "x": f"unknown: {index}"}
        for index in range(64)
    }
    assert describe_groups(group_alike(nodes)) == ["All 64 nodes are alike."]
    nodes["n0"]["library.hash"] = "bb"
    assert describe_groups(group_alike(nodes)) == ["63 nodes are alike.", "n0 has another library.hash (bb, not aa)."]
    assert describe_groups(group_alike({"n0": nodes["n0"]})) == []
