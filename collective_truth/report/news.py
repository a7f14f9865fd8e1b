"""What a report says of a run against a baseline."""

from collections import Counter
from collections.abc import Iterator

from collective_truth.analysis.result import Cases, News, Result
from collective_truth.report import words
from collective_truth.report.document import Bullets, Item, Section, bullets
from collective_truth.report.problems import break_items, fault_items

_MOST_ITEMS = 40


def news_headline(news: News) -> str:
    failing = {finding.case for finding in news.findings} | {broken.case or broken.phase for broken in news.breaks}
    counts = {
        "newly failing": failing,
        "newly unsupported": news.unsupported,
        "no longer checked": news.unchecked,
        "known": news.known.keys() - failing,
        "fixed": news.fixed,
    }
    tally = ", ".join(f"{len(cases):,} {word}" for word, cases in counts.items() if cases) or "none fails"
    answer = {"clean": "NOTHING NEW", "corrupt": "NEW CORRUPTION", "inconclusive": "NOT AS EXPECTED"}[news.verdict]
    return f"{answer} against {news.baseline}. Cases: {tally}."


def new_items(result: Result, news: News) -> Iterator[Item]:
    """All that keeps the run from being green, and what of the baseline did not count."""
    if news.spread:
        case, how = next(iter(news.spread.items()))
        yield Item(f"A known fault has spread, in {words.count(len(news.spread), 'case')}.", [f"{case} {how}."])
    yield from fault_items(result, news.findings)
    yield from (Item(f"In the baseline, {text}.") for text in news.void)
    yield from break_items(result, news.breaks)
    yield from cases_item("Newly unsupported", news.unsupported)
    yield from cases_item("No longer checked", news.unchecked)
    yield from map(Item, news.doubts)


def cases_item(title: str, cases: Cases) -> list[Item]:
    return [Item(f"{title}: {words.some(list(cases), 1)}")] if cases else []


def news_sections(result: Result) -> list[Section]:
    if not (news := result.news):
        return []
    new = list(new_items(result, news))[:_MOST_ITEMS]
    known = [f"{words.count(cases, 'case')}: {reason}" for reason, cases in Counter(news.known.values()).items()]
    lists = {
        "Newly failing": _arms_by_case(news),
        "Newly unsupported": news.unsupported,
        "No longer checked": news.unchecked,
        "Fixed: they passed, and can leave the baseline unless they come and go": news.fixed,
    }
    return [
        Section("New", [Bullets(new)] if new else []),
        *(
            Section(title, bullets([f"{case}, under {words.some(arms, 3)}" for case, arms in cases.items()]))
            for title, cases in lists.items()
        ),
        Section("Known", bullets(known)),
    ]


def _arms_by_case(news: News) -> Cases:
    cases: Cases = {}
    pairs = [*((f.case, f.arm) for f in news.findings), *((b.case or b.phase, b.arm) for b in news.breaks)]
    for case, arm in dict.fromkeys(pairs):
        cases.setdefault(case, []).append(arm)
    return cases
