"""The accelerators' part of the fingerprint, from sysfs, with gaps filled by the vendor's tool.

`gpu.N` counts in bus order over the whole machine, whatever a *_VISIBLE_DEVICES variable hides.
"""

import os
import re
from pathlib import Path

from collective_truth.evidence.gpu_tools import Report, ask_amd, ask_nvidia
from collective_truth.evidence.probe import entries, fields, is_unknown, read, size, unknown

_AMD, _NVIDIA = "0x1002", "0x10de"
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"
_FIELDS = ("name", "pci_id", "architecture", "memory", "driver", "firmware", "pcie_link", "pcie_atomics", "iommu")
# From the kernel's amdkfd/kfd_crat.h.
_LINK_ENABLED, _LINK_LACKS_ATOMICS, _LINK_TYPE_XGMI = 0b0001, 0b1100, 11


def gpu_fingerprint(root: Path) -> dict[str, str]:
    on_bus = entries(root / "sys/bus/pci/devices")
    gpus = {device.name: _from_pci(root, device) for device in on_bus or () if _is_accelerator(device)}
    _fill(gpus, _from_amd_topology(root))

    # A sandbox can hide sysfs and still pass the devices through.
    vendors = {gpu.get("pci_id", "")[:4] for gpu in gpus.values()}
    reports: list[Report] = []
    if _NVIDIA[2:] in vendors or any(os.path.exists(root / node) for node in ("dev/nvidiactl", "dev/dxg")):
        reports.append(ask_nvidia())
    if _AMD[2:] in vendors or os.path.exists(root / "dev/kfd"):
        reports.append(ask_amd())
    for report in reports:
        _fill(gpus, report.gpus)

    failures = "; ".join(report.failure.removeprefix("unknown: ") for report in reports if report.failure)
    missing = unknown(failures or "neither sysfs nor a vendor tool reports it")
    counted = bool(gpus) or (on_bus is not None and not failures)
    fingerprint = {"gpu.count": str(len(gpus)) if counted else missing}
    for index, (bus, gpu) in enumerate(sorted(gpus.items())):
        described = {"bus": bus, **dict.fromkeys(_FIELDS, missing), **gpu}
        fingerprint.update({f"gpu.{index}.{name}": value for name, value in described.items()})
    return fingerprint


def has_unlike_amd_gpus(root: Path = Path("/")) -> bool:
    """As cards beside a processor's own GPU are. Asking the runtime would start it."""
    return len({gpu.get("architecture") for gpu in _from_amd_topology(root).values()}) > 1


def _fill(gpus: dict[str, dict[str, str]], more: dict[str, dict[str, str]]) -> None:
    for bus, facts in more.items():
        gpu = gpus.setdefault(bus, {})
        gpu.update({name: value for name, value in facts.items() if name not in gpu or is_unknown(gpu[name])})


def _is_accelerator(device: Path) -> bool:
    """Other vendors' display controllers are a server's console or a VM's screen."""
    kind = read(device / "class")[:4]
    return kind == _ACCELERATOR_CLASS or (kind == _DISPLAY_CLASS and read(device / "vendor") in (_AMD, _NVIDIA))


def _from_pci(root: Path, device: Path) -> dict[str, str]:
    vendor, model, memory = read(device / "vendor"), read(device / "device"), read(device / "mem_info_vram_total")
    optional = {"name": read(device / "product_name"), "firmware": read(device / "vbios_version")}
    facts = {name: value for name, value in optional.items() if not is_unknown(value)}
    if not is_unknown(vendor) and not is_unknown(model):
        facts["pci_id"] = f"{vendor[2:]}:{model[2:]}"
    if memory.isdecimal():
        facts["memory"] = size(int(memory))
    if os.path.exists(device / "driver"):
        driver = (device / "driver").resolve().name
        version = read(root / "sys/module" / driver / "version")
        # A module built with the kernel has no version of its own.
        facts["driver"] = f"{driver} {'(in kernel)' if is_unknown(version) else version}"
    facts["pcie_link"] = _narrowest_link(device)
    facts["pcie_atomics"] = unknown("only root can read PCIe capabilities")
    facts["iommu"] = read(device / "iommu_group/type") if os.path.exists(device / "iommu_group") else "none"
    return facts


def _narrowest_link(device: Path) -> str:
    """The best that the whole path to the root port allows. The current speed and width drop when a GPU idles."""
    speeds, widths = [], []
    real = device.resolve()
    for hop in (real, *real.parents):
        speed = re.match(r"(\d+(?:\.\d+)?) GT/s", read(hop / "max_link_speed"))
        width = read(hop / "max_link_width")
        if not speed or not width.isdecimal() or not 0 < int(width) <= 32:
            break
        speeds.append(float(speed[1]))
        widths.append(int(width))
    return f"{min(speeds):g} GT/s x{min(widths)}" if speeds else unknown("sysfs gives no link speed")


def _from_amd_topology(root: Path) -> dict[str, dict[str, str]]:
    """What ROCm's runtime reads too. Nodes without SIMDs are processors."""
    nodes = {node: _numbers(node) for node in entries(root / "sys/class/kfd/kfd/topology/nodes") or ()}
    processors = {node.name for node, numbers in nodes.items() if numbers.get("simd_count") == 0}
    gpus: dict[str, dict[str, str]] = {}
    for node, numbers in nodes.items():
        if not numbers.get("simd_count") or "location_id" not in numbers:
            continue
        # The partitions of one GPU differ in the function number, which is dropped.
        location = numbers["location_id"]
        bus = f"{numbers.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"
        facts = gpus.setdefault(bus, {})
        if target := numbers.get("gfx_target_version"):
            facts["architecture"] = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
        for name, source in (("compute_firmware", "fw_version"), ("sdma_firmware", "sdma_fw_version")):
            facts[name] = str(numbers.get(source) or unknown("the driver does not report it"))
        links = [_numbers(link) for link in entries(node / "io_links") or ()]
        if any(links):
            facts["xgmi_links"] = str(sum(link.get("type") == _LINK_TYPE_XGMI for link in links))
        for link in links:
            if str(link.get("node_to")) in processors and link.get("flags", 0) & _LINK_ENABLED:
                facts["pcie_atomics"] = "no" if link["flags"] & _LINK_LACKS_ATOMICS else "yes"
    return gpus


def _numbers(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in fields(read(folder / "properties"), " ").items() if value.isdecimal()}
