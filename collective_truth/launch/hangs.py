"""What a run has learnt of its hangs, so that it does not wait for the same one in every trial.

After one hang a run cannot be clean. What is left to find is wrong data, in the calls that do return.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

STRIKES = 3
"""Failures in a row after which a case, a collective or an arm is given up."""


class Hangs:
    """Cases are known by their numbers. Arms share what they learn, but each gets to try for itself."""

    def __init__(self, collectives: Sequence[str]) -> None:
        self._collectives = collectives
        self._worked: set[int] = set()
        self._worked_in: dict[str, set[int]] = defaultdict(set)
        self._hung: set[str] = set()
        self._hopeless: set[str] = set()
        """Collectives of which some arm has given up cases."""
        self._strikes: Counter[tuple[str, str]] = Counter()
        self._hung_cases: Counter[int] = Counter()
        self.given_up: dict[str, set[int]] = defaultdict(set)
        """By arm."""

    def is_expected(self, arm: str, case: int) -> bool:
        if case in self._worked_in[arm]:
            return self._strikes[arm, self._collectives[case]] > 1
        return self._collectives[case] in self._hung or (bool(self._hung) and not self._worked)

    def worked(self, arm: str, cases: Iterable[int]) -> None:
        self._worked_in[arm].update(cases)
        self._worked |= self._worked_in[arm]

    def trial_ended(self, arm: str, hung: Iterable[int]) -> None:
        for collective in self._hung - {self._collectives[case] for case in hung}:
            self._strikes[arm, collective] = 0

    def hung(self, arm: str, case: int) -> None:
        collective = self._collectives[case]
        self._hung.add(collective)
        self._strikes[arm, collective] += 1
        self._hung_cases[case] += 1
        # An arm that hangs where another gave up is taken to be like it.
        alike = collective in self._hopeless and case not in self._worked_in[arm]
        if not (alike or self._strikes[arm, collective] >= STRIKES or (len(self._hung) > 1 and not self._worked)):
            return
        self._hopeless.add(collective)
        suspects = self._hopeless if alike else {collective}
        untried = (n for n, name in enumerate(self._collectives) if name in suspects and n not in self._worked)
        self.given_up[arm].update(untried, [case] if alike or self._hung_cases[case] >= STRIKES else [])
