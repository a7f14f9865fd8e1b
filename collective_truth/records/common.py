"""What the records of every kind of run share."""

from msgspec import Struct, field

MAX_WORLD = 1 << 17
"""The most ranks that a run may have."""


class Tagged(Struct, tag_field="type", omit_defaults=True):
    """Its `type` is its class's name, unless that says otherwise."""


class Node(Struct, omit_defaults=True):
    name: str
    ranks: list[int]
    devices: list[int]
    fingerprint: dict[str, str]
    buses: list[str] = field(default_factory=list)
