"""Draws trials per arm."""

from typing import Any

import pandas as pd

from collective_truth.report.figures.sheet import INK, LEFT, MUTED, RIGHT, RULE, Look, Sheet

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
_OUTCOMES = {
    "pass": Look("#0072b2"),
    "wrong": Look("#d55e00", "xxxx"),
    "hang": Look("#f0e442", "////", ink=INK),
    "error": Look(INK, "...."),
    "no result": Look(RULE, "\\\\\\\\", ink=MUTED),
}
_MAX_CELLS = 40
_HEIGHT = 0.22


def _bar(sheet: Sheet, x: float, y: float, width: float, counts: "pd.Series[int]", most: int) -> None:
    """A cell for each trial where they can be told apart. One failure in thousands still shows."""
    unit = width / max(most, 1)
    for outcome, count in counts[counts > 0].items():
        look = _OUTCOMES[str(outcome)]
        widths = [unit] * count if most <= _MAX_CELLS else [max(unit * count, 0.04)]
        for each in widths:
            sheet.box(x, y, each - 0.02 * (most <= _MAX_CELLS), _HEIGHT, look)
            x += each


def _score(counts: "pd.Series[int]", outcome: str) -> str:
    return f"{counts[outcome]:,}/{counts.sum():,}"


def _legend(sheet: Sheet, counts: pd.DataFrame) -> None:
    sheet.legend(_OUTCOMES, [name for name in _OUTCOMES if name != "no result" or counts[name].any()])


def arms(sheet: Sheet, data: dict[str, Any]) -> None:
    rows = pd.DataFrame(data["rows"])
    counts = rows[list(_OUTCOMES)]
    needed = max(max(sheet.measure(row["arm"], 10.5), sheet.measure(row["asked"], 7.5)) for row in data["rows"])
    names = min(max(needed, 0.8), 2.9)
    transport = RIGHT - min(max(0.7, *map(sheet.measure, rows["transport"])), 1.3)
    bars, channels = LEFT + names + 0.15, transport - 0.15
    bound = channels - 0.72
    passed = bound - 0.72
    width = passed - sheet.measure(_score(counts.sum(), "pass"), 10, "bold") - 0.15 - bars

    def numbers(y: float, *texts: str, **style: Any) -> None:
        for x, text in zip((passed, bound, channels), texts, strict=False):
            sheet.text(x, y, text, ha="right", **style)

    y = sheet.advance(0.28)
    for x, heading in ((LEFT, "arm"), (bars, "cold starts"), (transport, "transport")):
        sheet.text(x, y, heading, 9, color=MUTED)
    numbers(y, "passed", "rate ≤", data["unit"], size=9, color=MUTED)
    sheet.rule()
    sheet.advance(0.04)
    for place, row in enumerate(data["rows"]):
        asked = sheet.wrap(row["asked"], 7.5, names) if row["asked"] else []
        y, tally = sheet.advance(max(0.3, 0.26 + 0.13 * len(asked))), counts.iloc[place]
        sheet.text(LEFT, (top := y - 0.07 * len(asked)), row["arm"], 10.5, names)
        for number, line in enumerate(asked):
            sheet.text(LEFT, top + 0.16 + 0.13 * number, line, 7.5, names, color=MUTED)
        _bar(sheet, bars, y, width, tally, counts.sum(axis=1).max())
        numbers(y, _score(tally, "pass"), row["bound"], row["channels"])
        sheet.text(transport, y, row["transport"], room=RIGHT - transport)
    sheet.advance(0.04)
    sheet.rule()
    y, total = sheet.advance(0.32), pd.Series({name: data["total"][name] for name in _OUTCOMES})
    sheet.text(LEFT, y, "all arms", 10.5, weight="bold")
    numbers(y, _score(total, "pass"), data["total"]["bound"], weight="bold")
    _legend(sheet, counts)


def verdicts(sheet: Sheet, data: dict[str, Any]) -> None:
    panels = [pd.DataFrame(panel["rows"]).set_index("arm")[list(_OUTCOMES)] for panel in data["panels"]]
    both = pd.concat(panels)
    names = min(max(sheet.measure(name, 10.5) for name in panels[0].index), 1.8)
    width = (RIGHT - LEFT - names) / 2 - 0.25
    starts = (RIGHT - 2 * width - 0.25, RIGHT - width)
    y = sheet.advance(0.32)
    for x, panel in zip(starts, data["panels"], strict=True):
        sheet.text(x, y, panel["label"], 9.5, width - 0.5, "bold")
        sheet.text(x + width, y, "wrong", 9, color=MUTED, ha="right")
    sheet.rule()
    sheet.advance(0.06)
    room = width - 0.15 - sheet.measure("{0:,}/{0:,}".format(both.sum(axis=1).max()))
    for place, name in enumerate(panels[0].index):
        y = sheet.advance(0.3)
        sheet.text(LEFT, y, name, 10.5, names)
        for x, panel in zip(starts, panels, strict=True):
            _bar(sheet, x, y, room, panel.iloc[place], both.sum(axis=1).max())
            sheet.text(x + width, y, _score(panel.iloc[place], "wrong"), ha="right")
    _legend(sheet, both)
