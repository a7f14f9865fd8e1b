"""Seeded damage to real run folders: never a crash, never a false clean, and no wrong result lost."""

import json
import random
import shutil
from contextlib import suppress

import pytest

from collective_truth.analysis.verdict import load
from collective_truth.errors import UsageError
from collective_truth.report.formats import FORMATS

SEEDS = range(40)
ODD_VALUES = (None, True, -1, 0, 7, 10**30, 1e308, float("nan"), "", "x", "a/b", "\ud800", [], [[5, 1]], [None], {})


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def edit_lines(change):
    def damage(path, rng):
        if lines := lines_of(path):
            change(lines, rng.randrange(len(lines)), rng)
            path.write_bytes(b"".join(lines))

    return damage


def truncate(path, rng):
    content = path.read_bytes()
    path.write_bytes(content[: rng.randrange(max(1, len(content) - 1))])  # more than the last newline


def flip_bytes(path, rng):
    if content := bytearray(path.read_bytes()):
        for _ in range(rng.choice((1, 1, 5))):
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(content)


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def wrong_type(path, rng):
    lines = [path.read_bytes()] if path.suffix == ".json" else lines_of(path)
    with suppress(ValueError, IndexError):  # earlier damage may have left nothing to change
        record = json.loads(lines[at := rng.randrange(len(lines))])
        holder, key = rng.choice(list(places_in(record)))
        holder[key] = rng.choice(ODD_VALUES)
        lines[at] = json.dumps(record).encode() + b"\n"
        path.write_bytes(b"".join(lines))


LOSSES = {
    "delete a file": lambda path, rng: path.unlink(),
    "delete a line": edit_lines(lambda lines, at, rng: lines.pop(at)),
    "truncate": truncate,
    "duplicate": edit_lines(lambda lines, at, rng: lines.insert(rng.randrange(len(lines) + 1), lines[at])),
}
DAMAGE = {
    **LOSSES,
    "reorder": edit_lines(lambda lines, at, rng: rng.shuffle(lines)),
    "flip bytes": flip_bytes,
    "wrong type": wrong_type,
}


def verdict_of(folder):
    """None where the folder is refused."""
    try:
        result = load(folder)
    except UsageError:
        return None
    assert FORMATS["text"]([result]).startswith(result.verdict.upper())
    assert json.loads(FORMATS["json"]([result]))["verdict"] == result.verdict
    return result.verdict


@pytest.fixture
def damaged(tmp_path):
    def make(original, sealed, damages, seed, patterns=("*.jsonl",)):
        folder, rng = tmp_path / "run", random.Random(seed)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(original, folder)
        if not sealed:
            (folder / "SHA256SUMS").unlink()
        for name in damages:
            DAMAGE[name](rng.choice(sorted(path for each in patterns for path in folder.rglob(each))), rng)
        return folder

    return make


@pytest.fixture(scope="module")
def eventful_run(sweep):
    """Wrong data, stages, and a crash with the trial going on after it."""
    cases = ("all_gather.list/float32/n=64", "all_reduce/float32/n=64/op=sum", "broadcast/float32/n=64/root=0")
    return sweep(nproc=3, cases=cases, inject=("bad-link@1", "crash@2:only=all_reduce")).path


@pytest.mark.parametrize("name", DAMAGE)
def test_no_change_to_a_sealed_run_is_clean(name, clean_run, damaged):
    for seed in SEEDS:
        folder = damaged(clean_run, True, [name], seed, ("*.jsonl", "*.json"))
        same = all(p.read_bytes() == (clean_run / p.relative_to(folder)).read_bytes() for p in folder.rglob("*.json*"))
        assert (verdict_of(folder) == "clean") == (same and name != "delete a file"), seed


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("name", LOSSES)
def test_lost_or_doubled_records_are_inconclusive(name, sealed, clean_run, damaged):
    for seed in SEEDS:
        assert verdict_of(damaged(clean_run, sealed, [name], seed)) == "inconclusive", seed


def test_every_single_record_is_needed(clean_run, damaged):
    folder = damaged(clean_run, False, [], 0)
    assert verdict_of(folder) == "clean"
    for path in folder.rglob("*.jsonl"):
        lines = lines_of(path)
        for at, line in enumerate(lines):
            path.write_bytes(b"".join(lines[:at] + lines[at + 1 :]))
            assert verdict_of(folder) == "inconclusive", line
        path.write_bytes(b"".join(lines))


def test_a_control_that_lost_its_start_is_no_false_alarm(clean_run, damaged):
    folder = damaged(clean_run, False, [], 0)
    for path in folder.glob("ranks/*.jsonl"):
        path.write_bytes(b"".join(line for line in lines_of(path) if b'"type":"start"' not in line))
    assert verdict_of(folder) == "inconclusive"


def wrong_records(folder):
    """The lines that say a counted trial went wrong."""
    found = set()
    for path in folder.glob("ranks/*.jsonl"):
        parsed = {line.strip(): json.loads(line) for line in lines_of(path)}
        trials = {record["launch"] for record in parsed.values() if record.get("role") == "trial"}
        found |= {
            line
            for line, record in parsed.items()
            if record.get("launch") in trials and (record.get("wrong") or record.get("sent"))
        }
    return found


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("run", ["corrupt_run", "eventful_run"])
def test_a_wrong_result_stays_while_any_record_of_it_does(run, sealed, damaged, request):
    original = request.getfixturevalue(run)
    proof = wrong_records(original)
    for seed in range(3 * len(SEEDS)):
        folder = damaged(original, sealed, random.Random(seed).choices(list(DAMAGE), k=1 + seed % 3), seed)
        left = {line.strip() for path in folder.glob("ranks/*.jsonl") for line in lines_of(path)}
        assert verdict_of(folder) in (("corrupt",) if proof & left else ("corrupt", "inconclusive")), seed


def test_each_record_of_a_wrong_result_is_enough_alone(corrupt_run, damaged):
    folder = damaged(corrupt_run, False, [], 0)
    (folder / "ranks/0000.jsonl").unlink()
    for line in wrong_records(corrupt_run):
        (folder / "ranks/0001.jsonl").write_bytes(line)
        assert verdict_of(folder) == "corrupt", line


@pytest.mark.parametrize("field", ["run", "rank", "role", "arm", "trial", "members"])
def test_a_damaged_heading_hides_no_wrong_result(field, corrupt_run, damaged):
    folder = damaged(corrupt_run, False, [], 0)
    for path in folder.glob("ranks/*.jsonl"):
        parsed = [json.loads(line) for line in lines_of(path)]
        for record in parsed:
            if record["type"] in ("opened", "start") and field in record:
                record[field] = {str: "other", int: 99, list: []}[type(record[field])]
        path.write_text("".join(json.dumps(record) + "\n" for record in parsed))
    assert verdict_of(folder) == "corrupt"


@pytest.mark.parametrize("name", ["flip bytes", "wrong type"])
@pytest.mark.parametrize("run", ["clean_run", "eventful_run"])
def test_a_damaged_plan_or_journal_is_no_crash(run, name, damaged, request):
    original = request.getfixturevalue(run)
    allowed = {None, "inconclusive", verdict_of(original)}
    for seed in range(3 * len(SEEDS)):
        assert verdict_of(damaged(original, False, [name], seed, ("plan.json", "run.jsonl"))) in allowed, seed
