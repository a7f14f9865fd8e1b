"""A baseline as the YAML file that people edit and commit. docs/ci.md describes it."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from collective_truth.analysis.baseline import ENTRY_KINDS, Baseline, Entry, Setting, baseline_of
from collective_truth.analysis.patterns import expand
from collective_truth.analysis.reach import Rate, Reach
from collective_truth.analysis.verdict import load
from collective_truth.errors import UsageError
from collective_truth.evidence.reader import MAX_WORLD
from collective_truth.evidence.sources import is_source
from collective_truth.plan.files import Node, read_yaml
from collective_truth.plan.stress import SIZE_CLASSES
from collective_truth.records.spans import to_spans

_KEYS, _OPTIONAL_KEYS = ("known", "backend", "nproc", "arms", "cases"), ("hardware", "functions", "stress", "injected")
_ENTRY_KEYS = ("reason", "kind", "case")
_OPTIONAL_ENTRY_KEYS = ("route", "arm", "stress", "rank", "from", "elements", "size", "trials")
_MOST_ELEMENTS = 2**63


def load_baseline(path: Path) -> Baseline:
    """From a run folder, a bundle or a file."""
    if is_source(path):
        return baseline_of([load(path)], str(path))
    keys = _mapping(read_yaml(path, str(path), "baseline"), "a baseline", _KEYS, _OPTIONAL_KEYS)
    if not (arms := keys["arms"].mapping("arms")):
        raise keys["arms"].error("arms is empty")
    nproc = keys["nproc"].number("nproc", 1, MAX_WORLD)
    return Baseline(
        name=str(path),
        entries=() if keys["known"].is_empty else tuple(_entry(node, nproc) for node in keys["known"].items()),
        setting=Setting(
            keys["backend"].text("backend"),
            nproc,
            keys["hardware"].text("hardware") if "hardware" in keys else "",
        ),
        arms={name: way.text("an arm's route") for name, way in arms.items()},
        cases=tuple(node.parsed("cases", _exact) for node in _items(keys["cases"], "cases", "")),
        functions=_names(keys, "functions", ()),
        programs=_flag(keys, "stress"),
        injected=_flag(keys, "injected"),
    )


def _mapping(node: Node, what: str, required: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, Node]:
    keys = node.mapping(what, required + optional)
    if missing := [key for key in required if key not in keys]:
        raise node.error(f"{what} needs {', '.join(missing)}. `collective-truth baseline DIR` writes a whole one")
    return keys


def _items(node: Node, what: str, separators: str = ",") -> list[Node]:
    if not (items := node.items(separators)):
        raise node.error(f"{what} is an empty list")
    return items


def _names(keys: dict[str, Node], key: str, otherwise: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(node.text(key) for node in _items(keys[key], key)) if key in keys else otherwise


def _flag(keys: dict[str, Node], key: str) -> bool:
    return key in keys and keys[key].flag(key)


def _entry(node: Node, nproc: int) -> Entry:
    keys = _mapping(node, "an entry", _ENTRY_KEYS, _OPTIONAL_ENTRY_KEYS)
    in_programs = _flag(keys, "stress")
    if not (reason := " ".join(keys["reason"].text("reason").split())):
        raise keys["reason"].error("say why this failure is accepted")
    return Entry(
        cases=tuple(each.parsed("case", partial(_pattern, in_programs)) for each in _items(keys["case"], "case", "")),
        kinds=tuple(each.choice("kind", ENTRY_KINDS) for each in _items(keys["kind"], "kind")),
        reason=reason,
        routes=_names(keys, "route", ("*",)),
        arms=_names(keys, "arm", ("*",)),
        in_programs=in_programs,
        reach=_reach(keys, nproc),
    )


def _reach(keys: dict[str, Node], nproc: int) -> Reach:
    def ranks(key: str) -> tuple[int, ...] | None:
        if key not in keys:
            return None
        return tuple(rank for node in _items(keys[key], key) for rank in node.parsed(key, partial(_ranks, nproc)))

    sizes = [node.choice("size", SIZE_CLASSES) for node in _items(keys["size"], "size")] if "size" in keys else []
    return Reach(
        ranks=ranks("rank"),
        senders=ranks("from"),
        elements=keys["elements"].number("elements", 1, _MOST_ELEMENTS) if "elements" in keys else None,
        sizes=tuple(sizes) or None,
        rate=keys["trials"].parsed("trials", _rate) if "trials" in keys else None,
    )


def _ranks(nproc: int, text: str) -> range:
    if text == "*":
        return range(nproc)
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)
    ranks = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not ranks or ranks[-1] >= nproc:
        raise UsageError(f'cannot read the rank {text!r}. Write one from 0 to {nproc - 1}, a range such as 0-3, or "*"')
    return ranks


def _rate(text: str) -> Rate:
    match = re.fullmatch(r"([0-9]{1,9}) of ([0-9]{1,9})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise UsageError(f"cannot read {text!r} as how many trials failed. Write it as in 2 of 20")
    return Rate(int(match[1]), int(match[2]))


def _pattern(in_programs: bool, text: str) -> str:
    if any(in_programs and "*" in each.partition("/")[0] for each in expand(text)):
        raise UsageError(f"{text} would accept any collective. Name it, as in all_reduce/*")
    return text


def _exact(text: str) -> str:
    if "*" in "".join(expand(text)):
        raise UsageError("cases lists what must still be checked, so it takes no *")
    return text


def baseline_text(baseline: Baseline) -> str:
    setting = baseline.setting
    lines = [
        "# Failures that collective-truth accepts. Anything else is new. Give each entry its real reason.",
        *(["injected: true  # planted faults, which excuse no real ones"] if baseline.injected else []),
        "known:",
        *(line for entry in baseline.entries for line in _entry_lines(entry)),
        "",
        "# What was checked. A run that checks less is not green.",
        f"backend: {_quoted(setting.backend)}",
        f"nproc: {setting.nproc}",
        *([f"hardware: {_quoted(setting.hardware)}"] if setting.hardware else []),
        f"arms: {_quoted(baseline.arms)}",
        *([f"functions: {_quoted(baseline.functions)}"] if baseline.functions else []),
        *(["stress: true"] if baseline.programs else []),
        *_listed("cases", baseline.cases, ""),
    ]
    return "\n".join(lines) + "\n"


def _entry_lines(entry: Entry) -> Iterator[str]:
    yield f"  - reason: {_quoted(entry.reason)}"
    yield f"    kind: [{', '.join(entry.kinds)}]"
    yield f"    route: {_quoted(entry.routes)}"
    if entry.arms != ("*",):
        yield f"    arm: {_quoted(entry.arms)}"
    if entry.in_programs:
        yield "    stress: true"
    reach = entry.reach
    if reach.ranks:
        yield f"    rank: {_rank_list(reach.ranks)}"
    if reach.senders:
        yield f"    from: {_rank_list(reach.senders)}"
    if reach.elements:
        yield f"    elements: {reach.elements}"
    if reach.sizes:
        yield f"    size: [{', '.join(reach.sizes)}]"
    if reach.rate:
        yield f"    trials: {reach.rate}"
    yield from _listed("case", entry.cases, "    ")


def _rank_list(ranks: Iterable[int]) -> str:
    words = [str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in to_spans(ranks)]
    return f"[{', '.join(words)}]"


def _listed(key: str, patterns: tuple[str, ...], indent: str) -> Iterable[str]:
    if len(patterns) == 1:
        return [f"{indent}{key}: {_quoted(patterns[0])}"]
    return [f"{indent}{key}:", *(f"{indent}  - {_quoted(pattern)}" for pattern in patterns)]


def _quoted(value: object) -> str:
    """JSON is YAML too."""
    return json.dumps(value, ensure_ascii=False)
