"""What a number of trials can rule out."""

import math
from functools import lru_cache


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


@lru_cache(maxsize=1024)
def upper_bound(failures: int, trials: int, confidence: float = 0.95) -> float | None:
    """The one-sided Clopper-Pearson bound on the failure rate; None without trials."""
    if not trials:
        return None
    low, high = failures / trials, 1.0
    while high - low > 1e-9:
        rate, chance = (low + high) / 2, 0.0
        for seen in range(failures, -1, -1):  # the terms only shrink from here
            term = math.exp(_log_choose(trials, seen) + seen * math.log(rate) + (trials - seen) * math.log1p(-rate))
            chance += term
            if term < 1e-13:
                break
        low, high = (rate, high) if chance > 1 - confidence else (low, rate)
    return high


def chance_of_no_failure(failures: int, trials: int, other_trials: int) -> float:
    """Fisher's exact test: if two arms were alike, how likely is it that all the failures fell in the first?"""
    return math.exp(_log_choose(trials, failures) - _log_choose(trials + other_trials, failures))
