"""Reads the JSON of nccl-tests (`-J FILE`); and the JSON and CSV of rccl-tests (`-Z FORMAT -x FILE`), which differ."""

import json
import math
import re
from collections import Counter
from typing import Any

from collective_truth.inspect.perf_rows import PerfRun, Row

_KNOWN_KEYS = ('"nccl_version"', '"nwrong"', '"out_of_bounds"', '"busBw"')
_DOCUMENT = re.compile(r'(?:\[\s{0,80})?\{\s{0,80}"')
_SIZE_OR_WRONG = re.compile(r'"(size|nwrong|#?wrong)"\s{0,8}:\s{0,8}"?(\d{1,20})')
_CSV_ROW = re.compile(
    r"(?<!\d)\d{1,9},[A-Za-z]\w{0,39},(?P<ranks>(?:\d{1,7},){1,4})(?P<size>\d{1,19}),[a-z]\w{0,15},\w{0,16},[01],"
    r"(?:[-+.\w]{1,24},){2}(?P<busBw>\d{1,20}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?|-?nan|inf),(?P<wrong>\d{1,19}|N/A)"
)


def read_perf_csv(text: str) -> list[PerfRun]:
    """By position, since an excerpt has no header. With MPI, one of the numbers before the size counts the ranks."""
    rows = _CSV_ROW.finditer(re.sub(r'"|(?<=,) ', "", text))
    records = [row.groupdict() | {"ranks": max(map(int, row["ranks"].split(",")[:-1]))} for row in rows]
    return [_from_rccl_tests(records, complete=False)] if records else []


def read_perf_json(text: str) -> list[PerfRun]:
    if not any(key in text for key in _KNOWN_KEYS):
        return []
    runs = []
    loose_records = []
    position = 0
    while start := _DOCUMENT.search(text, position):
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
            if isinstance(document, list):
                runs.append(_from_rccl_tests(document, complete=True))
            elif "busBw" in document:
                loose_records.append(document)
            else:
                runs.append(_from_nccl_tests(document))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            runs.append(_salvage(text[start.start() :]))
            break
    if loose_records:
        try:
            runs.append(_from_rccl_tests(loose_records, complete=False))
        except (ValueError, TypeError, LookupError):
            runs.append(_salvage(text))
    return runs


def _from_nccl_tests(document: dict[str, Any]) -> PerfRun:
    config = document.get("config", {})
    group_sizes = Counter(device.get("group") for device in config.get("devices", ()))
    run = PerfRun(
        validation=bool(config["validation"]) if "validation" in config else None,
        ranks=max(group_sizes.values(), default=None),
        counts_all_ranks=True,
    )
    for result in document.get("results", ()):
        placements = [result[name] for name in ("out_of_place", "in_place") if result.get(name)]
        run.rows.append(_row(result["size"], [placement["nwrong"] for placement in placements]))
        run.moved_data |= any(float(placement.get("bus_bw", 0)) > 0 for placement in placements)
    if footer := document.get("out_of_bounds"):
        # nccl-tests writes its booleans as strings.
        run.failed_checks = _count(footer["count"]) or int(footer.get("okay") in (False, "false"))
    return run


def _from_rccl_tests(records: list[dict[str, Any]], complete: bool) -> PerfRun:
    """This format has no footer. A closed list shows that the run ended; one record to a line does not."""
    rows = [_row(record["size"], [record["#wrong" if "#wrong" in record else "wrong"]]) for record in records]
    ranks = [_count(record[key]) for record in records for key in ("ranks", "gpus") if key in record]
    return PerfRun(
        ranks=min(ranks, default=None),
        counts_all_ranks=True,
        moved_data=any(float(record["busBw"]) > 0 for record in records),
        rows=rows,
        failed_checks=sum(row.wrong for row in rows) if complete else None,
    )


def _row(size: Any, wrong_counts: list[Any]) -> Row:
    counts = [_count(count) for count in wrong_counts if count not in (None, "N/A")]
    worst = max(counts, default=0)
    return Row(_count(size), checked=bool(counts), wrong=worst > 0, wrong_elements=worst)


def _count(value: Any) -> int:
    if not 0 <= float(str(value)) < 2**64:
        raise ValueError(f"not a count: {value!r}")
    return math.ceil(float(value))


def _salvage(text: str) -> PerfRun:
    """A run that dies leaves its JSON unfinished, and the wrong counts written until then still stand."""
    run = PerfRun(abort="the JSON is cut short or malformed")
    size = 0
    for key, number in _SIZE_OR_WRONG.findall(text):
        if key == "size":
            size = int(number)
        else:
            run.rows.append(_row(size, [min(int(number), 2**63)]))
    return run
