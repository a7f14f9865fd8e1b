"""Finds network and hardware addresses in text, and leaves the version numbers that look like them."""

import re
from collections.abc import Callable
from ipaddress import ip_address

Alias = Callable[[str, str], str]
"""(kind, the address in its one spelling) -> what to write in its place."""

# The first group is one that addresses really begin with: `c10::` is a C++ namespace, and valid IPv6 too.
_IPV6 = re.compile(
    r"(?<![0-9a-z])(?:[23f][0-9a-f]{3}|0000)(?::[0-9a-f]{0,5}){2,8}(?:(?:\.\d{1,3}){3})?(?![0-9a-z])"
    r"|(?<![\w:>)])::1(?![\w:])",
    re.IGNORECASE,
)
_IPV4 = re.compile(r"(?<![0-9A-Za-z])(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?!\d|\.\d)")
_MAC = re.compile(
    r"(?<![0-9a-z])[0-9a-f]{2}([:-])[0-9a-f]{2}(?:\1[0-9a-f]{2}){4,18}(?![0-9a-z])"
    r"|(?<=enx|wlx)[0-9a-f]{12}\b",  # an interface named after its address
    re.IGNORECASE,
)
_GPU_UUID = re.compile(r"(?<=GPU-|MIG-)[0-9a-f]{8}[0-9a-f-]{8,28}")
_PORT = re.compile(r"\]?[:<]\d")
_VERSION_BEFORE = re.compile(
    r"(?:(?:version|release|firmware|driver|rocm|hip|cuda|cudnn|[nr]ccl|torch)[\s:=\"'-]{1,6}|==|\.so\.)$",
    re.IGNORECASE,
)
_VERSION_AFTER = re.compile(r"\+[a-z]|\.?(?:rc|dev|post|dist-info)", re.IGNORECASE)
_INSIDE_A_NAME = re.compile(r"\w[-/]$")


def replace_addresses(text: str, alias: Alias) -> str:
    text = _IPV6.sub(lambda match: _ipv6(match[0], alias), text)
    text = _IPV4.sub(lambda match: match[0] if _is_version(match) else _ip(match[0], alias) or match[0], text)
    text = _MAC.sub(lambda match: alias("mac", re.sub("[:-]", "", match[0]).lower()), text)
    return _GPU_UUID.sub(lambda match: alias("uuid", match[0]), text)


def _ipv6(text: str, alias: Alias) -> str:
    """The match may have run on into a port, or the colon of a sentence."""
    for address in (text, text.rpartition(":")[0]):
        if replaced := _ip(address, alias):
            return replaced + text[len(address) :]
    return text


def _ip(text: str, alias: Alias) -> str | None:
    try:
        address = ip_address(text)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified:
        return text
    return alias("loopback" if address.is_loopback else f"ipv{address.version}", str(address))


def _is_version(match: re.Match[str]) -> bool:
    text, start = match.string, match.start()
    if _PORT.match(text, match.end()):
        return False
    before = text[max(0, start - 16) : start]
    if _VERSION_BEFORE.search(before) or _VERSION_AFTER.match(text, match.end()):
        return True
    # As in cublas-12.8.4.1 or cuda/12.8.0.1, unless it begins as a site's own addresses do.
    return bool(_INSIDE_A_NAME.search(before)) and not match[0].startswith(("10.", "100.", "172.", "192."))
