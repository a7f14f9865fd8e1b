"""The accelerators' part of the fingerprint, from sysfs, with gaps filled by the vendor's tool.

Only named fields are kept, so no serial number gets out. `gpu.N` counts in bus order over the whole machine, whatever
a *_VISIBLE_DEVICES variable hides.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collective_truth.machine.facts import entries, fields, is_unknown, read, size, tool_output, unknown

_BUS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$")
_NO_VALUE = re.compile(r"\[?(N/A|Not Supported|Unknown Error|None|)\]?")


@dataclass(frozen=True)
class Report:
    gpus: dict[str, dict[str, str]]
    """By bus address."""
    failure: str | None = None


def ask_nvidia() -> Report:
    output = tool_output(
        "nvidia-smi",
        "--query-gpu=pci.bus_id,name,compute_cap,driver_version,vbios_version,memory.total",
        "--format=csv,noheader,nounits",
    )
    rows = [row for line in output.splitlines() if len(row := line.split(", ")) == 6]
    return _report(
        "nvidia-smi",
        output,
        (
            {
                "bus": bus,
                "name": name,
                "architecture": f"sm_{capability.replace('.', '')}" if capability[:1].isdecimal() else None,
                "driver": f"nvidia {driver}",
                "firmware": firmware,
                "memory": size(int(mib) << 20) if mib.isdecimal() else None,
            }
            for bus, name, capability, driver, firmware, mib in rows
        ),
    )


def ask_amd() -> Report:
    current = _ask_amd_smi()
    if current.failure is None:
        return current
    older = _ask_rocm_smi()
    if older.failure is None:
        return older
    return Report({}, f"{current.failure}; {older.failure.removeprefix('unknown: ')}")


def _ask_amd_smi() -> Report:
    output = tool_output("amd-smi", "static", "--asic", "--bus", "--vbios", "--json")
    document = _json(output)
    cards = _at(document, "gpu_data") or document  # ROCm 7 wraps the list
    return _report(
        "amd-smi",
        output,
        (
            {
                "bus": _at(card, "bus", "bdf"),
                "name": _at(card, "asic", "market_name"),
                "architecture": _at(card, "asic", "target_graphics_version"),
                "firmware": _at(card, "vbios", "part_number") or _at(card, "ifwi", "part_number"),
            }
            for card in (cards if isinstance(cards, list) else ())
        ),
    )


def _ask_rocm_smi() -> Report:
    output = tool_output("rocm-smi", "--showbus", "--showproductname", "--showvbios", "--json")
    document = _json(output)
    return _report(
        "rocm-smi",
        output,
        (
            {
                "bus": _at(card, "PCI Bus"),
                "name": _at(card, "Card Series") or _at(card, "Card series"),
                "architecture": _at(card, "GFX Version"),
                "firmware": _at(card, "VBIOS version"),
            }
            for card in (document.values() if isinstance(document, dict) else ())
        ),
    )


def _report(tool: str, output: str, cards: Iterable[dict[str, Any]]) -> Report:
    if is_unknown(output):
        return Report({}, output)
    gpus = {
        bus[0]: {name: str(value) for name, value in card.items() if not _NO_VALUE.fullmatch(str(value))}
        for card in cards
        if (bus := _BUS.search(str(card.pop("bus")).lower()))
    }
    return Report(gpus, None if gpus else unknown(f"{tool} listed no GPU"))


def _json(output: str) -> Any:
    """These tools print warnings around their JSON."""
    start = re.search(r"^[\[{]", output, re.MULTILINE)
    try:
        return json.JSONDecoder().raw_decode(output, start.start())[0] if start else None
    except ValueError:
        return None


def _at(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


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
