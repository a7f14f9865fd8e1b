"""One file per library: how it starts, its knobs, its refusals and how its log reads. Never imports torch."""

from dataclasses import replace

from collective_truth.backends.base import Backend
from collective_truth.backends.flagcx import FLAGCX
from collective_truth.backends.gloo import GLOO
from collective_truth.backends.nccl import NCCL
from collective_truth.backends.rccl import RCCL
from collective_truth.backends.vendors import ECCL, HCCL

BACKENDS = {backend.name: backend for backend in (GLOO, NCCL, RCCL, FLAGCX, HCCL, ECCL)}


def backend_for(name: str, device: str | None = None) -> Backend:
    """The row for `name`. Any other name is a third party's, and goes to torch as it is."""
    row = BACKENDS.get(name) or Backend(name=name, title=name, torch_backend=name, device=None)
    return replace(row, device=device) if device else row
