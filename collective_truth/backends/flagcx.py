"""FlagCX, through its torch plugin, and its log. A vendor library runs underneath, so its settings apply too."""

import re
from dataclasses import replace

from collective_truth.backends.base import Backend, Observed
from collective_truth.backends.log_text import ignored_variables, plain_text, warnings_in
from collective_truth.backends.nccl import NCCL, RCCL
from collective_truth.backends.nccl_log import read_nccl_log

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


FLAGCX = Backend(
    name="flagcx",
    title="FlagCX",
    torch_backend="flagcx",
    device=None,
    imports=("flagcx",),
    prefixes=("FLAGCX_", "HCCL_", "ECCL_", *RCCL.prefixes),
    observable=rf"FLAGCX_(USE_(HETERO|HOST)_COMM|CLUSTER_SPLIT_LIST|P2P_DISABLE)|{RCCL.observable}",
    debug_variables={"FLAGCX_DEBUG": "INFO", "FLAGCX_DEBUG_SUBSYS": "INIT,ENV,NET,P2P,COLL", **RCCL.debug_variables},
    debug_file_variables={"flagcx": "FLAGCX_DEBUG_FILE", **NCCL.debug_file_variables},
    read_log=read_flagcx_log,
    must_prove_itself=True,
    can_start_eagerly=False,
    loopback={
        "FLAGCX_SOCKET_IFNAME": "lo",
        "FLAGCX_SOCKET_FAMILY": "AF_INET",
        "FLAGCX_IB_DISABLE": "1",
        "FLAGCX_FORCE_NET_SOCKET": "1",
        **NCCL.loopback,
    },
    host_id_variables=("FLAGCX_HOSTID", *NCCL.host_id_variables),
    conf_files=tuple(dict.fromkeys(("~/.flagcx.conf", "/etc/flagcx.conf", *NCCL.conf_files, *RCCL.conf_files))),
    libraries=r"lib(flagcx|[nrhe]ccl)\.so",
    refusals=(
        r"data type is not supported for FlagCX process group",
        r"Cannot use ReduceOp\.\w+ with (FlagCX|boolean inputs)",
        r"Unhandled ReduceOp",
        r"^flagcxNotSupported: ",
        r"Float8 dtypes are not currenl?tl?y supported",
        r"flagcx only support same size",
        r"All input and output tensors must be the same size",
        r"Tensors must be non-overlapping and dense",
        # The rest are only in a log: the exception gives a result code and no reason.
        r"Unsupported reduction operation \d+",
        r"Unsupported data type \d+",
        r"Unsupported communication operation \d+ since cluster count",
        *NCCL.refusal_codes,
    ),
    refusal_codes=NCCL.refusal_codes,
)
