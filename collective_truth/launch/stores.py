"""A new key-value store for every launch: keys left by an earlier one would break the next start."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def file_store(scratch: str) -> Iterator[str]:
    """For one node. Unlike a TCPStore client, it never stalls on a reverse name lookup."""
    path = Path(scratch, f"store-{secrets.token_hex(8)}")
    try:
        yield f"file:{path}"
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def tcp_store(host: str) -> Iterator[str]:
    from torch.distributed import TCPStore

    server = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    yield f"tcp:{host}:{server.port}"
