"""Signs that a rank communicates in ways that never pass torch's dispatcher, so that its job cannot be called clean."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from collective_truth.watcher.groups import library_name
from collective_truth.watcher.link import Link
from collective_truth.watcher.wire import Kind


class Communicator(NamedTuple):
    """Somebody's own collectives, which call a library or a kernel directly."""

    title: str
    module: str
    made_if: str | None = None
    """An attribute of that module which is empty until one is made. Without it, loading the module counts."""


_COMMUNICATORS = (
    Communicator("vLLM's own communicator", "vllm.distributed"),
    Communicator("SGLang's own communicator", "sglang.srt.distributed"),
    Communicator("TensorRT-LLM's own communicator", "tensorrt_llm"),
    Communicator("DeepSpeed's own all-reduce", "deepspeed.comm.custom_collective"),
    Communicator("AITER's collectives", "aiter.dist"),
    Communicator("FlashInfer's collectives", "flashinfer.comm"),
    Communicator("DeepEP's all-to-all", "deep_ep"),
    Communicator("MORI's collectives", "mori"),
    Communicator("MSCCL++", "mscclpp"),
    Communicator("NVSHMEM", "nvshmem.core"),
    Communicator("CuPy's NCCL", "cupy.cuda.nccl"),
    Communicator("Horovod", "horovod.torch"),
    Communicator("Transformer Engine's userbuffers", "transformer_engine.pytorch.module.base", "_ub_communicators"),
)


class Bypasses:
    """Tells the watcher of each sign once."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._told: set[str] = set()
        self._idle: dict[str, str] = {}
        """By name, the groups on which we expect calls and have seen none, with the words for each."""
        self._has_used_a_gpu = False
        names: dict[Any, str] = dist.distributed_c10d._world.pg_names  # type: ignore[assignment]
        self._default_group = names.get(dist.group.WORLD, "")
        for process_group, name in list(names.items()):
            self.note_group(name, process_group)

    def tell(self, what: str) -> None:
        """`what` completes a sentence whose subject is the rank."""
        if what not in self._told:
            self._told.add(what)
            self._link.send(Kind.BYPASSED, what.encode())

    def note_group(self, name: str, process_group: Any) -> None:
        """Engines make a GPU group through torch, and then go around it. So can a group that is written in Python."""
        if process_group.size() < 2:
            return
        libraries = {
            device.type: library_name(process_group._get_backend(device).name())
            for device in process_group._device_types
        }
        if any(library.startswith("fake") for library in libraries.values()):
            return
        title = "the default group" if name == self._default_group else f"group {name}"
        if any(device != "cpu" and library != "gloo" for device, library in libraries.items()):
            self._idle[name] = f"made no call through torch on {title}, which is for GPUs"
        elif type(process_group) is not dist.ProcessGroup:
            self._idle[name] = f"had {title}, which is written in Python"

    def note_call(self, group_name: str, device: torch.device) -> None:
        """Is told of each call that carries data."""
        if device.type != "cpu":
            self._has_used_a_gpu = True
            self._idle.pop(group_name, None)

    def look_for_communicators(self) -> None:
        for title, module_name, made_if in _COMMUNICATORS:
            module = sys.modules.get(module_name)
            if module is not None and (made_if is None or vars(module).get(made_if)):
                self.tell(f"loaded {title}")

    def finish(self) -> None:
        """Tells all that is known when the rank leaves its default group."""
        self.look_for_communicators()
        if self._has_used_a_gpu:
            # Under a device mesh, the default group serves only to make the others.
            self._idle.pop(self._default_group, None)
        for what in self._idle.values():
            self.tell(what)
