"""What the figures plot, and that each can be drawn."""

import io
import json
from dataclasses import replace

import matplotlib
import pytest
from conftest import command
from msgspec import structs
from PIL import Image

from collective_truth.analysis.result import Suspects, Trial
from collective_truth.analysis.verdict import load
from collective_truth.plan.model import Arm
from collective_truth.records.common import Node
from collective_truth.records.run import Pin
from collective_truth.report.figures import DATA_KEY, inline_figures, render
from collective_truth.report.figures.plots import all_plots, plot_of


def as_script(run):
    """The run as a script would have claimed it, had it seen nothing."""
    arms = [
        replace(arm, trials=[Trial(t.arm, t.number, "pass", firings=t.firings) for t in arm.trials]) for arm in run.arms
    ]
    script = replace(Pin.of("theirs", b""), sees="rank 0")
    return replace(run, arms=arms, controls=[], header=structs.replace(run.header, script=script))


def embedded(png):
    return json.loads(Image.open(io.BytesIO(png)).info[DATA_KEY])


def wrong_by_panel(plot):
    return [sum(row["wrong"] for row in panel["rows"]) for panel in plot.data["panels"]]


def test_the_command_draws_what_the_runs_allow(clean_run, corrupt_run, tmp_path):
    assert command("figures", clean_run, corrupt_run, "--out", tmp_path).code == 0
    drawn = {path.stem: embedded(path.read_bytes()) for path in tmp_path.iterdir()}
    assert set(drawn) == {"arms-1", "arms-2", "support-1", "support-2", "verdicts-2", "corruption-2", "machines"}
    for stem, plot in drawn.items():
        assert "Gloo" in plot["notes"][-1] and "on CPU" in plot["notes"][-1]
        assert ("no injected faults" if stem.endswith("1") else "INJECTED FAULTS: bitflip@1") in plot["notes"][-1]
    rows = drawn["arms-1"]["data"]["rows"]
    assert [(row["pass"], row["bound"], row["channels"]) for row in rows] == [(2, "78%", "1"), (2, "78%", "2")]


def test_a_page_gets_only_the_figures_that_say_something(clean_run, corrupt_run):
    clean, corrupt = load(clean_run), load(corrupt_run)
    assert inline_figures(clean) == {}
    figures = inline_figures(replace(corrupt, arms=[*corrupt.arms, clean.arms[1]]))
    alt, png = figures["arms"]
    assert set(figures) == {"arms", "corruption"} and alt.startswith("CORRUPT") and "INJECTED" in alt
    assert embedded(png)["kind"] == "arms" and len(png) < 100_000


def test_damage_on_rank_1_is_missed_by_rank_0_and_by_the_script(clean_run, corrupt_run):
    ours = load(corrupt_run)
    assert wrong_by_panel(plot_of("verdicts", [ours])) == [0, 2]
    assert wrong_by_panel(plot_of("verdicts", [ours, as_script(ours)])) == [0, 2]
    assert plot_of("verdicts", [load(clean_run), as_script(ours)]) is None


def test_the_fault_matrix_puts_the_script_beside_ours(sweep):
    specs = ("bitflip@1", "nan@1:only=scatter")
    ours = sweep(suite="upstream", arms=tuple(Arm(spec, 1, inject=(spec,)) for spec in specs))
    plot = all_plots([ours, as_script(ours)])["faults"]
    assert embedded(render(plot))["data"] == {
        "rows": ["bitflip", "nan"],
        "columns": ["script theirs, rank 1", "collective-truth, rank 1"],
        "cells": [["missed", "named"], ["did not fire", "did not fire"]],
    }


def test_the_corruption_map_shows_the_flipped_element(corrupt_run):
    for panel in plot_of("corruption", [load(corrupt_run)]).data["panels"]:
        (mark,) = panel["marks"]
        assert (panel["slots"], mark["rank"], mark["kind"], mark["stop"] - mark["start"]) == (2, 1, "flipped-bits", 1)


@pytest.mark.parametrize(("world", "cell"), [(8, [5, 7, 3]), (512, [0, 0, 3])])
def test_one_bad_link_is_visible_at_any_size(corrupt_run, world, cell):
    run = load(corrupt_run)
    run = replace(run, plan=replace(run.plan, nproc=world), suspects=Suspects(edges={(5, 7): 3}))
    plot = plot_of("links", [run])
    assert plot.data["cells"] == [cell]
    image = Image.open(io.BytesIO(render(plot))).convert("RGB")
    heat_map = image.crop((0, 0, image.width * 3 // 4, image.height))  # without the colour scale
    assert sum(count for count, (red, _, blue) in heat_map.getcolors() if red > blue + 80) >= 100


def test_among_many_arms_the_wrong_one_is_drawn(clean_run, corrupt_run):
    run = load(clean_run)
    passing = [replace(run.arms[0], arm=Arm(f"arm{number}", 2)) for number in range(40)]
    plot = plot_of("arms", [replace(run, arms=[*passing, *load(corrupt_run).arms])])
    assert plot.data["rows"][-1]["wrong"] == 2
    assert plot.data["total"]["pass"] == 80 and "17 more arms not drawn." in plot.notes


def test_missing_trials_are_not_drawn_as_passes(clean_run):
    run = load(clean_run)
    (row,) = plot_of("arms", [replace(run, arms=[replace(run.arms[0], planned=5)])]).data["rows"]
    assert (row["pass"], row["no result"]) == (2, 3)


def test_two_machines_show_what_differs_and_what_is_unknown(clean_run):
    run = load(clean_run)
    facts = {**run.fingerprint, "os.kernel": "5.4", "host.name": "other", "nic.firmware": "7"}
    plot = plot_of("machines", [run, replace(run, nodes=[Node("other", [0], [], facts)])])
    _, differs, unknown, _ = plot.data["groups"]
    assert differs["rows"] == [["os.kernel", run.fingerprint["os.kernel"], "5.4"]]
    assert [row[0] for row in unknown["rows"]] == ["nic.firmware"]


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text(clean_run):
    run, name = load(clean_run), "$\\broken{$ 通道\n" + "x" * 5000
    run = replace(run, arms=[replace(run.arms[0], arm=Arm(name, 2, {"A": name}))])
    with matplotlib.rc_context({"text.usetex": True}):
        assert embedded(render(plot_of("arms", [run])))["data"]["rows"][0]["arm"] == name
