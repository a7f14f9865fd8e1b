"""Reads FlagCX's debug log. No line of it gives the version or names the runner, so the runner is inferred."""

import re
from dataclasses import replace

from collective_truth.backends.log_text import ignored_variables, plain_text, warnings_in
from collective_truth.backends.nccl_log import read_nccl_log
from collective_truth.backends.observed import Observed

_INITIALISED = "FLAGCX INFO Intra-node topology: "
_RUNNER_TRACES = {
    "host": re.compile(r"FLAGCX (?:INFO Flagcx timings - (?:BOOTSTRAP|GLOO|MPI) |WARN Host comm is required)"),
    "hybrid": re.compile(r"FLAGCX INFO (?:No|Found) available plan "),
    # FlagCX builds its own transport for a single cluster only when told to use it.
    "uni": re.compile(r"FLAGCX INFO rank = \d{1,7}, nranks = \d{1,7}, nclusters = 1,"),
}
_BEYOND_PASS_THROUGH = re.compile(
    r"FLAGCX INFO (?:Using network |Flagcx RuntimeProxy |cluster \d{1,7} c2cSchedule\[[1-9]|rank = \d{1,7}, nranks)"
)
_NETWORK = re.compile(r"FLAGCX INFO Using network (\w{1,40})")
_CONNECTION = re.compile(r"FLAGCX INFO (P2P|NET) (?:Send|Recv) setup: rank (\d{1,7}) (?:->|<-) peer (\d{1,7}) ")


def read_flagcx_log(text: str) -> Observed:
    """Read FlagCX's log, and the vendor library's if `text` holds that too.

    `library` is None unless FlagCX itself initialised. Channels and tuning are the vendor library's.
    """
    text = plain_text(text)
    vendor = read_nccl_log(text)
    initialised = _INITIALISED in text
    return replace(
        vendor,
        library="FlagCX" if initialised else None,
        version=None,
        build=None,
        transports=tuple(sorted({*vendor.transports, *_own_transports(text)})),
        runners=_runners(text) if initialised else (),
        inner=" ".join(filter(None, (vendor.library, vendor.version))) or None,
        ignored=ignored_variables(text),
        warnings=warnings_in(text, "FLAGCX") + vendor.warnings,
    )


def _runners(text: str) -> tuple[str, ...]:
    """The runner is chosen per call, so one log can show several."""
    traced = tuple(runner for runner, trace in _RUNNER_TRACES.items() if trace.search(text))
    if traced or _BEYOND_PASS_THROUGH.search(text):
        return traced
    return ("homo",)


def _own_transports(text: str) -> set[str]:
    network = _NETWORK.search(text)
    names = {"P2P": "P2P", "NET": f"NET/{network[1] if network else 'unknown'}"}
    # A rank also connects to itself, always by P2P.
    return {names[kind] for kind, rank, peer in _CONNECTION.findall(text) if rank != peer}
