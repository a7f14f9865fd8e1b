"""Replaces host names, user names, home folders and addresses in text, each always by the same alias.

A name is replaced wherever it stands as a word. But a host may be called `gloo`, and the user is often `root`: a name
that is also an ordinary word of the evidence is replaced only where its surroundings say that it is a name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from ipaddress import ip_address

from collective_truth.backends.log_text import FRAME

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


HOME = re.compile(r"(?:/[\w.-]{1,64}){0,4}?/(?:home\d?|homes|[Uu]sers)/(\w[\w.-]{0,63})(?<!\.)")
"""Captures the user."""

# Words of the libraries' logs, of stacks, of plans and of the aliases, which a machine or an account may be named too.
_ORDINARY = re.compile(
    r"root|user|admin|test|host|localhost|node|master|worker|server|client|main|default|baseline|home|of|ip|mac|uuid"
    r"|loopback|ubuntu|debian|linux|docker|python|torch|lib|dev|gpu|cpu|cuda|hip|rocm|amd|nvidia|nccl|rccl|flagcx|gloo"
    r"|lo|net|network|socket|p2p|shm|ib|ring|tree|algo|proto|channels?|coll|comm|via|version|git|info|warn|bytes|setup"
    r"|rank|peer|cluster|runner|plan|all|by|to|pass|fail|wrong|hang|error|correct|finding|[\W\d]+|.",
    re.IGNORECASE,
)
_DOMAIN = r"(?:(?:\.[a-z][a-z0-9-]{0,62}){2,8}|\.(?:localdomain|local|internal|lan|cluster|com|org|net|edu))"
_BEFORE = {
    "host": re.compile(r"(?:@|://|(?:host|node|addr|name|endpoint)\w*[\"']? ?[=:] ?[\"']?|host(?:name)? )$", re.I),
    "user": re.compile(
        r"(?:~|-of-|torchinductor_|/(?:scratch|data|work|tmp|u)/|(?:user|logname)\w*[\"']? ?[=:] ?[\"']?)$", re.I
    ),
}
_AFTER = {"host": re.compile(r"\]?:\d{2,5}\b(?!\.\d)"), "user": re.compile(r"@[A-Za-z<]")}
_SHORTEST_DISTINCTIVE_WORD = 4
"""A shorter one turns up inside other words by chance."""
_ESCAPE = re.compile(r"(?:\\[nt]|\x1b\[[\d;]*m)$")


class Names:
    def __init__(
        self,
        names: Iterable[tuple[str, str]],
        homes: Collection[str] = (),
        vocabulary: Collection[str] = (),
        without_secrets: Callable[[str], str] = str,
    ) -> None:
        """`names` are (kind, name), where the kind is host, user, or `name` for one to hide come what may."""
        self.aliases: dict[str, dict[str, str]] = defaultdict(dict)
        """Kind -> original -> alias."""
        self._vocabulary, self._without_secrets = vocabulary, without_secrets
        self._meanings: dict[str, dict[str, str]] = defaultdict(dict)
        for kind, name in names:
            alias = self._meanings[name].get(kind) or self._alias(kind, name)
            # The libraries cut a host's name at its first dot.
            for spelling in filter(None, (name, name.partition(".")[0] if kind == "host" else None)):
                self._meanings[spelling].setdefault(kind, alias)
        self._names = re.compile(f"({_any_of(self._meanings)})({_DOMAIN}?)(?![0-9A-Za-z])")
        self._distinctive_words = [
            (re.compile(re.escape(word), re.IGNORECASE), alias)
            for word, alias in sorted(self.aliases["name"].items(), key=lambda entry: -len(entry[0]))
            if len(word) >= _SHORTEST_DISTINCTIVE_WORD and not self.is_ordinary(word)
        ]
        self._homes = re.compile(rf"(?<![\w.>])(?:{_any_of(homes)})(?![\w-]|\.\w)")

    def __call__(self, text: str) -> str:
        text = self._homes.sub("<home>", self._without_secrets(text))
        text = HOME.sub(lambda match: f"<home-of-{self._alias('user', match[1])}>", text)
        text = replace_addresses(text, lambda kind, address: f"<{self._alias(kind, address)}>")
        text = self._names.sub(self._replace, text)
        # A project's name is also in its libraries, classes and variables: libacme.so, AcmeError, ACME_DEBUG.
        for word, alias in self._distinctive_words:
            text = word.sub(alias, text)
        return text

    def exactly(self, kind: str, name: str) -> str:
        """For a field that holds nothing but a name."""
        return self._meanings.get(name, {}).get(kind) or self(name)

    def is_ordinary(self, name: str) -> bool:
        return name in self._vocabulary or bool(_ORDINARY.fullmatch(name))

    def _alias(self, kind: str, original: str) -> str:
        known = self.aliases[kind]
        return known.setdefault(original, f"{kind}-{len(known) + 1}")

    def _replace(self, match: re.Match[str]) -> str:
        name, domain, text = match[1], match[2], match.string
        meanings, before = self._meanings[name], text[max(0, match.start() - 24) : match.start()]
        if "host" in meanings and FRAME.match(text, match.end()):
            return meanings["host"]  # even in mid-word: ranks print into each other's lines
        if before[-1:].isalnum() and not _ESCAPE.search(before):
            return match[0]
        kind = _kind_in_context(meanings, before, match) if re.search(r"[^\W\d]", name) else None
        in_identifier = len(name) < 4 and "_" in (before[-1:], text[match.end() : match.end() + 1])
        if not kind and "name" not in meanings and (in_identifier or self.is_ordinary(name)):
            return match[0]
        kind = kind or next(iter(meanings))
        return meanings[kind] + ("" if kind == "host" else domain)


def _kind_in_context(kinds: Iterable[str], before: str, match: re.Match[str]) -> str | None:
    for kind in kinds:
        if kind in _BEFORE and (_BEFORE[kind].search(before) or _AFTER[kind].match(match.string, match.end())):
            return kind
    return None


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True))) or "(?!)"
