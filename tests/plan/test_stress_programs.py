"""What stress programs draw, and that their steps are safe."""

from collections import Counter

import pytest

from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import COLLECTIVES
from collective_truth.plan.model import Stress
from collective_truth.plan.schedule import Schedule, count_manners, is_fed, manners_of
from collective_truth.plan.stress import Menu, menu_cases


def programs(world, number, on_host=False, **narrowed):
    asked = {"collectives": (), "dtypes": (), "counts": (), "exact": ()} | narrowed
    stress = Stress(counts=asked["counts"], exact=bool(asked["exact"]))
    menu = Menu([case.id for case in menu_cases(world, **asked)], (), stress, world, on_host)
    return [menu.program("seed/arm/0", at) for at in range(number)]


@pytest.mark.parametrize("world", [2, 5])
def test_they_follow_from_the_seed_and_reach_every_call_size_and_manner(world):
    drawn = programs(world, 400)
    assert drawn[:20] == programs(world, 20)
    cases = {parse_case(call.case) for program in drawn for call in program}
    assert not [case.id for case in cases if case.obstacle(world)]
    assert {case.call for case in cases} == set(COLLECTIVES)
    assert {case.root for case in cases} == {None, *range(world)}
    assert min(case.count for case in cases) == 0 and max(case.count for case in cases) > 8 << 20
    assert set(sum(map(Counter, map(count_manners, drawn)), Counter())) == set(manners_of(["torch"]))
    assert any(len({call.case for call in program}) == 1 and len(program) == 512 for program in drawn)


def test_flags_narrow_them():
    drawn = programs(2, 30, collectives=["reduce_scatter"], dtypes=["half"], counts=(7, 9))
    cases = {parse_case(call.case) for program in drawn for call in program}
    assert {(case.collective, case.dtype, case.count) for case in cases} == {
        ("reduce_scatter", "float16", n) for n in (7, 9)
    }
    exact = ["broadcast/int8/n=3/root=1/offset=1", "all_reduce/int32/n=3/op=sum"]
    assert {call.case for program in programs(2, 30, exact=exact) for call in program} == set(exact)


@pytest.mark.parametrize("every", [1, 3])
def test_no_step_touches_memory_in_flight_or_mixes_communicators_on_a_device(every):
    for whole in programs(3, 120):
        calls = whole[::every]
        schedule = Schedule(calls, on_host=False)
        place = {number: spare.buffer for spare, number in schedule.spares.items()}
        cases = [parse_case(each.case) for each in (*calls, *schedule.spares)]
        flying, holds, finished, stream = {}, {}, set(), 0
        for do, number, other in schedule.steps:
            if do == "stream":
                stream = number
            elif do.startswith("produce"):
                assert place[other] not in holds
                holds[place[other]] = number
            elif do == "consume":
                assert other not in flying and holds.pop(place[other]) == number
                finished.add(number)
            elif do in ("issue", "start"):
                mine = (cases[number].group, cases[number].row.pairwise)
                assert all((cases[each].group, False) == mine for each in flying)
                assert not (number < len(calls) and is_fed(calls, number) and number - 1 in flying)
                flying.update({number: stream} if do == "start" else {})
                finished.add(number)
            elif do == "wait":
                assert flying.pop(number) == stream
        assert not flying and not holds and finished >= set(range(len(calls)))
