"""The machine's fingerprint: flat, with dotted keys, and read without root rights.

Fingerprints are shared, compared between nodes and compared on resume. So apart from `host.name` and bus addresses
they hold nothing that identifies a machine, and nothing that changes while it runs.
"""

import hashlib
import os
import platform
import re
import resource
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from collective_truth.machine.facts import entries, fields, is_unknown, read, size, unknown, unreadable
from collective_truth.machine.gpus import gpu_fingerprint

# Other boot options name disks, addresses and at times credentials.
_BOOT_OPTION = re.compile(
    r"((amd_|intel_)?iommu(\.\w+)?|pci|pcie_(aspm|acs_override|ports)|numa(_balancing)?|transparent_hugepage"
    r"|(default_)?hugepages(z)?|nokaslr|mem_encrypt|swiotlb|(amdgpu|amdttm|ttm|nvidia(_uvm|_drm|-drm)?)\.\w+)(=.*)?"
)
_CONTAINER_MARKS = {
    ".dockerenv": "docker",
    "run/.containerenv": "podman",
    ".singularity.d": "apptainer",
    "run/secrets/kubernetes.io": "kubernetes",
    "run/systemd/container": "container",
}
_VIRTUAL_BOARD = re.compile(r"QEMU|KVM|VMware|Virtual|Xen", re.IGNORECASE)


def host_fingerprint(root: Path = Path("/")) -> dict[str, str]:
    """`root` is where proc, sys and etc are found."""
    # The first processor is enough, and the kernel takes long to describe hundreds.
    cpu = fields(read(root / "proc/cpuinfo", limit=4096), ":")
    return {
        "host.name": platform.node() or unknown("the host has no name"),
        "os.name": _os_name(root),
        "os.kernel": read(root / "proc/sys/kernel/osrelease"),
        "os.boot_options": _boot_options(root),
        "os.numa_balancing": read(root / "proc/sys/kernel/numa_balancing"),
        "platform.machine": _machine(root, cpu),
        "platform.container": _container(root),
        "platform.iommu": _iommu(root),
        "cpu.architecture": platform.machine() or unknown("uname does not say"),
        "cpu.model": _cpu_model(cpu),
        "cpu.online": read(root / "sys/devices/system/cpu/online"),
        "cpu.numa_nodes": read(root / "sys/devices/system/node/online"),
        "memory.total": _memory(root),
        "limits.shm": _shared_memory(root),
        "limits.memlock": _lockable_memory(),
        "nic.drivers": _network_drivers(root),
        "nic.rdma": _rdma_ports(root),
        **gpu_fingerprint(root),
    }


def library_hash(path: str) -> str:
    """The file's SHA-256. These libraries run to hundreds of megabytes, so it is remembered until the file changes."""
    try:
        status = os.stat(path)
        return _sha256(path, status.st_ino, status.st_ctime_ns, status.st_size)
    except OSError as error:
        return unreadable(os.path.basename(path), error)


@cache
def _sha256(path: str, *version: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _os_name(root: Path) -> str:
    name = fields(read(root / "etc/os-release"), "=").get("PRETTY_NAME", "").strip("\"'")
    return name or unknown("os-release gives no name")


def _boot_options(root: Path) -> str:
    line = read(root / "proc/cmdline")
    if is_unknown(line):
        return line
    return " ".join(option for option in line.split() if _BOOT_OPTION.fullmatch(option)) or "none relevant"


def _machine(root: Path, cpu: dict[str, str]) -> str:
    if "flags" in cpu:
        return "VM" if "hypervisor" in cpu["flags"].split() else "bare metal"
    if _VIRTUAL_BOARD.search(read(root / "sys/class/dmi/id/product_name")):
        return "VM"
    return unknown("neither the processor nor the board reports a hypervisor")


def _container(root: Path) -> str:
    for mark, kind in _CONTAINER_MARKS.items():
        if os.path.exists(root / mark):
            return kind
    groups = read(root / "proc/1/cgroup")
    if is_unknown(groups):
        return groups
    runtime = re.search(r"docker|kubepods|containerd|lxc", groups)
    return runtime[0] if runtime else "none detected"


def _iommu(root: Path) -> str:
    groups = entries(root / "sys/kernel/iommu_groups")
    if groups is None:
        return unknown("iommu_groups cannot be read")
    return "on" if groups else "off"


def _cpu_model(cpu: dict[str, str]) -> str:
    if "CPU part" in cpu:
        return f"Arm implementer {cpu.get('CPU implementer')} part {cpu['CPU part']}"
    return cpu.get("model name") or cpu.get("cpu") or unknown("cpuinfo gives no model")


def _memory(root: Path) -> str:
    kib = fields(read(root / "proc/meminfo"), ":").get("MemTotal", "").removesuffix(" kB")
    return size(int(kib) * 1024) if kib.isdecimal() else unknown("meminfo gives no total")


def _shared_memory(root: Path) -> str:
    try:
        volume = os.statvfs(root / "dev/shm")
    except OSError as error:
        return unreadable("/dev/shm", error)
    return size(volume.f_blocks * volume.f_frsize) if volume.f_blocks else "unlimited"


def _lockable_memory() -> str:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return "unlimited"
    return f"{limit // 1024} KiB" if limit < 2**20 else size(limit)


def _network_drivers(root: Path) -> str:
    """By driver, as an interface's name can spell its MAC address."""
    interfaces = entries(root / "sys/class/net")
    if interfaces is None:
        return unknown("the list of interfaces cannot be read")
    drivers = (interface / "device/driver" for interface in interfaces)
    return _tally(driver.resolve().name for driver in drivers if os.path.exists(driver))


def _rdma_ports(root: Path) -> str:
    if entries(root / "sys/class") is None:
        return unknown("sysfs cannot be read")
    return _tally(
        f"{read(port / 'link_layer')} at {read(port / 'rate')} (firmware {read(adapter / 'fw_ver')})"
        for adapter in entries(root / "sys/class/infiniband") or ()
        for port in entries(adapter / "ports") or ()
    )


def _tally(names: Iterable[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(Counter(names).items())) or "none"
