"""The answer on one screen: the verdict, what is wrong and where, what was not tested, and what to do next."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from collective_truth.analysis.result import Break, Finding, Result, worst_first
from collective_truth.report import words
from collective_truth.report.coverage import untested_topics
from collective_truth.report.document import Bullets, Command, Item, printable
from collective_truth.report.news import cases_item, new_items, news_headline
from collective_truth.report.problems import blame_items, break_items, fault_items, suspect_items
from collective_truth.report.run import arm_notes, control_lines, extent, headline, script_sections
from collective_truth.report.watch import NEVER_SEEN, stress_command, watch_items

COLUMNS, ROWS = 80, 23
"""The next prompt takes the last of 24 rows."""


@dataclass(frozen=True)
class Brief:
    head: Sequence[str]
    items: Sequence[Item]
    """As many as there is room for are shown."""
    untested: Sequence[str]
    commands: Sequence[Command]
    closing: Sequence[str] = ()


def runs_brief(results: Sequence[Result]) -> Brief:
    """Of several runs, the worst."""
    worst, *others = worst_first(results)
    brief = _run_brief(worst)
    if not others:
        return brief
    tally = ", ".join(f"{count:,} {word}" for word, count in Counter(run.verdict for run in (worst, *others)).items())
    which = f"Of {len(results):,} runs ({tally}; --verbose has all), this is the worst: {worst.path}"
    return replace(brief, head=[*brief.head, which])


def _run_brief(result: Result) -> Brief:
    if result.header.watch:
        issue = [*next_commands(result.path, None)][not result.findings :]
        commands = [*stress_command(result)[: len(result.findings)], *issue]
        return Brief([headline(result), words.caption(result)], list(watch_items(result)), list(NEVER_SEEN), commands)
    news = [news_headline(result.news)] if result.news else []
    untested = [] if result.header.script else untested_topics(result)
    return Brief([headline(result), *news, words.caption(result)], list(_items(result)), untested, list(_next(result)))


def problem_items(result: Result) -> Iterator[Item]:
    yield from suspect_items(result)
    faults = fault_items(result, result.findings)
    yield from (*faults[:1], *blame_items(result)[:2], *faults[1:])
    yield from break_items(result, result.breaks)


def _items(result: Result) -> Iterator[Item]:
    if result.header.script:
        _, claimed = script_sections(result)
        yield from (item for block in claimed.blocks if isinstance(block, Bullets) for item in block.items)
        yield from break_items(result, result.breaks)
    if news := result.news:
        yield from new_items(result, news)
        yield from cases_item("Fixed", news.fixed)
        return
    if not result.header.script:
        yield from problem_items(result)
    yield from map(Item, result.doubts[result.verdict == "inconclusive" :])  # the headline has the first
    yield from (Item(f"Route {route} was skipped: {why}.") for route, why in result.plan.skipped_routes.items())
    if result.verdict == "clean":
        yield from map(Item, [extent(result), *control_lines(result), *arm_notes(result)])


def _next(result: Result) -> Iterator[Command]:
    failed = result.news or result
    against = [f"--baseline={result.news.baseline}"] if result.news else []
    if result.stopped and not result.header.script and len(result.nodes) == 1 and result.path.is_dir():
        yield words.ours("run", "--resume", f"--out={result.path}", *against, purpose="finish it")
    if failed.findings or failed.breaks:
        yield from next_commands(result.path, None if result.header.script else _to_shrink(result), against)
    else:
        yield words.ours("report", words.path_word(result.path), *against, "--verbose", purpose="every detail")


def _to_shrink(result: Result) -> list[str]:
    """Left to itself, `shrink` might take a known fault."""
    if not result.news:
        return []
    new: list[Finding | Break] = [*result.news.findings, *result.news.breaks]
    if not (first := next((each for each in new if each.case and "/" in each.case), None)):
        return []
    return [*(words.arm_option(first.arm) if len(result.arms) > 1 else []), f"--case={first.case}"]


def next_commands(folder: Path, shrink: list[str] | None, against: Sequence[str] = ()) -> Iterator[Command]:
    path = words.path_word(folder)
    yield words.ours("report", path, *against, "--format=markdown", purpose="for an issue")
    if shrink is not None:
        yield words.ours("shrink", path, *shrink, purpose="the least that fails")
    yield words.ours("report", path, *against, "--verbose", purpose="every detail")


def as_screen(brief: Brief) -> str:
    head = [line for text in brief.head for line in _wrapped(text, most=3)]
    ending = [_untested_line(brief.untested)] if brief.untested else []
    commands, closing = list(map(_command_lines, brief.commands)), list(map(printable, brief.closing))
    items = list(map(_item_lines, brief.items))
    # Long paths take rows. The first command and the first item stay, and later commands give way to that item.
    while True:
        tail = [*ending, *(["Next:"] if commands else []), *(line for lines in commands for line in lines), *closing]
        room = ROWS - _rows([*head, *tail]) - 2
        if len(commands) <= 1 or room > len(items[0] if items else ()):
            break
        commands.pop()
    return "\n\n".join("\n".join(lines) for lines in (head, _fitted(items, room), tail) if lines)


def _fitted(items: list[list[str]], room: int) -> list[str]:
    if sum(map(len, items)) <= room:
        return [line for lines in items for line in lines]
    shown, taken = items[0][: max(1, room - 1)], 1
    while taken < len(items) and len(shown) + len(items[taken]) < room:
        shown, taken = shown + items[taken], taken + 1
    return [*shown, f"- And {len(items) - taken or 'some'} more; --verbose has all."]


def _rows(lines: Sequence[str]) -> int:
    return sum(-(-len(line) // COLUMNS) for line in lines)


def _wrapped(text: str, most: int, first: str = "", later: str = "  ") -> list[str]:
    options = {"initial_indent": first, "subsequent_indent": later, "placeholder": " ..."}
    return textwrap.wrap(printable(text), COLUMNS, max_lines=most, break_on_hyphens=False, **options)  # type: ignore[arg-type]


def _item_lines(item: Item) -> list[str]:
    details = (line for text in (*item.details, item.link or "") for line in _wrapped(text, 2, "  ", "    "))
    return [*_wrapped(item.text, 3, "- "), *details]


def _untested_line(topics: Sequence[str]) -> str:
    lines = (
        f"Not tested: {', '.join(topics[:n])}{', and more' * (n < len(topics))}." for n in range(len(topics), 0, -1)
    )
    return printable(next((line for line in lines if len(line) <= COLUMNS), "Not tested: see --verbose."))


def _command_lines(command: Command) -> list[str]:
    """Broken only between words, and so that a shell still takes it."""
    first, *rest = map(printable, command.quoted)
    lines = [f"  {first}"]
    for word in rest:
        if len(f"{lines[-1]} {word} \\") <= COLUMNS:
            lines[-1] += f" {word}"
        else:
            lines[-1:] = [f"{lines[-1]} \\", f"    {word}"]
    if command.purpose and len(remarked := f"{lines[-1]:<54}  # {command.purpose}") <= COLUMNS:
        lines[-1] = remarked
    return lines
