"""Reads the debug log of NCCL or of RCCL, which frames its lines as "NCCL INFO" too."""

import re

from collective_truth.backends.base import Observed, Tuning
from collective_truth.backends.log_text import ignored_variables, plain_text, warnings_in
from collective_truth.backends.rccl_paths import DDA_SET_UP, bypassing_calls

_VERSION = r"(\d{1,3}\.\d{1,3}\.\d{1,3})"
_RCCL_BANNER = re.compile(
    rf"RCCL version (?:: )?{_VERSION}(?:(?:\+hip[\d.]{{1,20}} |-)[\w./-]{{0,80}}:([0-9a-f]{{7,40}}\+?))?"
)
# torch's error messages say "NCCL version 2.27.7" under RCCL as well; only NCCL's own banner goes on with "+cuda".
_NCCL_BANNER = re.compile(rf"NCCL version {_VERSION}(\+cuda)?")
_NCCL_BUILD = re.compile(r"NCCL git version \S{1,80} ([0-9a-f]{7,40}\+?)")
_RCCL_ONLY = (
    "NCCL INFO ROCr version",
    "NCCL INFO Hipruntime",
    "NCCL INFO RCCL_",
    "NCCL INFO RCCL ",
    "NCCL INFO mscclpp_nccl",
    "NCCL INFO ncclDda",
    ": taking DDA ",
    " impl selected: algo ",
    "coll channels:",
    "/hipify/",
)
_RCCL_ONLY_PATTERNS = (
    re.compile(r" comm 0x[0-9a-f]{1,16} nRanks \d"),  # the end of a connection's line
    re.compile(r" task \d{1,10} globalrank \d"),  # the end of a call's line
    re.compile(r"NCCL INFO [^\n]{0,160}?\bHWID\b"),  # the trace of a kernel's launch
)

# NCCL puts the number before the label; newer RCCL puts it after.
_CHANNELS_BUILT = re.compile(r"NCCL INFO (\d{1,4}) coll channels,|, coll channels:(\d{1,4})")
# A connection line looks alike, but has a one-digit connection index after the slash and then `rank[device]`.
_RING = re.compile(r"NCCL INFO Channel \d{2,4}/(\d{2,4}) : {1,8}\d{1,7}(?![\d\[])")
_CONNECTION = re.compile(r"\] via (?:(P2P|SHM)/|(?:COLL)?NET/([\w .-]{1,40})/)")

_CHOICE = re.compile(
    r"NCCL INFO (?:(\w{1,32}): )?(\d{1,20}) Bytes -> Algo (\w{1,32}) proto (\w{1,32})"
    r"(?: channel\{Lo\.\.Hi\}=\{(\d{1,4})\.\.(\d{1,4})\})?"
)
_OTHER_PATH = re.compile(
    r"NCCL INFO (\w{1,32}) \[(Symmetric|Copy Engine|Hierarchical CE)\]: (\d{1,20}) Bytes -> "
    r"(?:Kernel (\w{1,80}) nchannels (\d{1,4}))?"
)
# NCCL 2.28 has no line for a call on the copy engines, but it sets them up only when the first such call is queued.
_COPY_ENGINES_SET_UP = "NCCL INFO Init CE, rank "
# Being told of a buffer is logged too, and proves nothing.
_REGISTERED = re.compile(r" - (?:IPC|NET|COLLNET) (?:register|reuse) (?:buffer|userbuff) |ly registered NVLS ")
# Before 2.24 the log gives numbers.
_ALGORITHMS = dict(
    zip("0123456", ("TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"), strict=True)
)
_PROTOCOLS = {"0": "LL", "1": "LL128", "2": "SIMPLE"}


def read_nccl_log(text: str) -> Observed:
    """Read the logs of any number of ranks. The channel count is that of the first communicator."""
    text = plain_text(text)
    library, version, build = _identity(text)
    channels, doubts = _channels(text)
    tuning = _tuning(text) | bypassing_calls(text)
    if library == "NCCL" and version and version.startswith("2.28.") and _COPY_ENGINES_SET_UP in text:
        tuning.add(Tuning("", 0, "COPY_ENGINE", "", 0))
    return Observed(
        library=library,
        version=version,
        build=build,
        channels=channels,
        transports=tuple(sorted({local or f"NET/{network}" for local, network in _CONNECTION.findall(text)})),
        tuning=tuple(sorted(tuning)),
        registered=bool(_REGISTERED.search(text)),
        dda_set_up=bool(DDA_SET_UP.search(text)),
        ignored=ignored_variables(text),
        warnings=doubts + warnings_in(text, "NCCL"),
    )


def _identity(text: str) -> tuple[str | None, str | None, str | None]:
    """The library, its version and its git hash."""
    if banner := _RCCL_BANNER.search(text):
        return "RCCL", banner[1], banner[2]
    banner = _NCCL_BANNER.search(text)
    version = banner[1] if banner else None
    if not (banner and banner[2]) and _has_rccl_lines(text):
        return "RCCL", version, None
    if banner or "NCCL INFO " in text or "NCCL WARN " in text:
        build = _NCCL_BUILD.search(text)
        return "NCCL", version, build[1] if build else None
    return None, None, None


def _has_rccl_lines(text: str) -> bool:
    return any(sign in text for sign in _RCCL_ONLY) or any(sign.search(text) for sign in _RCCL_ONLY_PATTERNS)


def _channels(text: str) -> tuple[int | None, tuple[str, ...]]:
    """The channels built, and a warning if the list of rings tells another story."""
    ring_totals = [int(total) for total in _RING.findall(text)]
    summary = _CHANNELS_BUILT.search(text)
    if not summary:
        return (ring_totals[0] if ring_totals else None), ()
    built = int(summary[1] or summary[2])
    # Only a communicator's rank 0 lists rings, so the first list in the text may belong to a later communicator.
    if ring_totals and built not in ring_totals:
        return built, (f"the log gives {built} channels in its summary, but lists {ring_totals[0]} rings",)
    return built, ()


def _tuning(text: str) -> set[Tuning]:
    if " Bytes -> " not in text:
        return set()
    choices = {
        Tuning(
            collective,
            int(size),
            _ALGORITHMS.get(algorithm, algorithm.upper()),
            _PROTOCOLS.get(protocol, protocol.upper()),
            max(0, int(high) - int(low) + 1) if high else 0,
        )
        for collective, size, algorithm, protocol, low, high in set(_CHOICE.findall(text))
    }
    choices.update(
        Tuning(collective, int(size), path.upper().replace(" ", "_"), kernel, int(channels or 0))
        for collective, path, size, kernel, channels in set(_OTHER_PATH.findall(text))
    )
    return choices
