"""This machine's fingerprint, as a run would record it."""

import importlib.util

from collective_truth.backends import backend_for
from collective_truth.errors import UsageError
from collective_truth.evidence.fingerprint import host_fingerprint
from collective_truth.evidence.inherited import inherited_settings
from collective_truth.evidence.portable import Portable
from collective_truth.evidence.probe import unknown
from collective_truth.launch.choice import survey_here
from collective_truth.plan.request import Request


def local_fingerprint(request: Request) -> dict[str, str]:
    """Without a working torch it is the host's part. What was asked of a torch that lacks it is an error."""
    try:
        backend, answer = survey_here(request, fingerprint=True)
        fingerprint = {"backend": backend, **answer["fingerprint"]}
    except UsageError as error:
        if importlib.util.find_spec("torch") and (request.backends or request.device or request.imports):
            raise
        settings = inherited_settings(backend_for(next(iter(request.backends), "nccl")))
        fingerprint = {**host_fingerprint(), "torch.version": unknown(str(error).partition("\n")[0]), **settings}
    portable = Portable()
    return {key: portable(value) for key, value in fingerprint.items()}
