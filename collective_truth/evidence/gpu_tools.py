"""Asks nvidia-smi, amd-smi or rocm-smi about the GPUs. Only named fields are kept, so no serial number gets out."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from collective_truth.evidence.probe import is_unknown, size, tool_output, unknown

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
