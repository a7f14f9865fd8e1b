"""Timings inside a live Gloo group. Run under torchrun; rank 0 prints them as JSON."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from collective_truth import check
from collective_truth.plan.cases import parse_case
from collective_truth.plan.collectives import FUNCTIONS
from collective_truth.plan.suites import suite_cases
from collective_truth.preflight import Live
from collective_truth.records.trial import Begin, Events
from collective_truth.routes.torch import current_name


def small_cases(events: Events) -> list[float]:
    """Each case's time, from its id to its record, less the time inside the library."""
    inside = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            started = time.perf_counter()
            result = function(*args, **kwargs)
            inside += time.perf_counter() - started
            return result

        return call

    functions = {name: timed(getattr(dist, current_name(name))) for name in FUNCTIONS}
    checker = Live(dist.group.WORLD, None, functions, 60).start()
    cases = [*suite_cases("upstream", dist.get_world_size()), *suite_cases("quick", dist.get_world_size())]
    # Async calls spend the library's time in wait(), which cannot be told from ours.
    ids = [case.id for case in cases if case.count <= 4096 and not case.mode and case.call != "batch_isend_irecv"]
    samples = []
    for position, text in enumerate(ids):
        inside, started = 0.0, time.perf_counter()
        events.emit(Begin(position))
        (outcome,) = checker.run(parse_case(text))
        events.emit(outcome)
        if outcome.word == "pass":
            samples.append(time.perf_counter() - started - inside)
    return samples


def main(what: str) -> None:
    dist.init_process_group("gloo")
    dist.barrier()
    if what == "small":
        with tempfile.TemporaryDirectory() as scratch:
            samples = small_cases(Events(Path(scratch, "events")))
    else:
        started = time.perf_counter()
        check()
        samples = [time.perf_counter() - started]
    if dist.get_rank() == 0:
        print(json.dumps(samples), flush=True)
    dist.destroy_process_group()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
