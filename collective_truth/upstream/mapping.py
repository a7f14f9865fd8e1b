"""Gives a script that hard-codes "nccl" and one GPU for each rank the backend and device that are really there."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from collective_truth.memory.device import Device
from collective_truth.routes.torch import as_local_rank, lazy_start_arguments

Note = Callable[[str], None]
"""Told of each thing that is changed, when it is."""

_ON_DEVICE = "_collective_truth_on_device"


def _as_cuda(place: Any) -> torch.device | None:
    if type(place) is int:
        return torch.device("cuda", place)
    if isinstance(place, str | torch.device) and str(place).startswith("cuda"):
        return torch.device(place)
    return None


class DeviceMapping(TorchFunctionMode):
    """Every CUDA device means this rank's own, so that mapping a mapped device changes nothing."""

    def __init__(self, device: Device, note: Note) -> None:
        super().__init__()
        self.device, self._own, self._note = device, device.torch_device, note

    def place(self, asked: Any) -> Any:
        cuda = _as_cuda(asked)
        if cuda is None or (self._own.type == "cuda" and cuda.index in (None, self._own.index)):
            return asked
        self._note(f"{cuda} -> {self._own}")
        return self._own

    def redirect_cuda_functions(self) -> None:
        for name in ("set_device", "synchronize"):
            setattr(torch.cuda, name, self._redirected(name))
        if self._own.type != "cuda":
            torch.cuda.current_device = lambda: self._own.index or 0

    def _redirected(self, name: str) -> Callable[..., None]:
        real = getattr(self.device.module, name)

        def call(device: Any = None) -> None:
            if self._own.type != "cuda" or self.place(device) is not device:
                self._note(f"torch.cuda.{name} -> {self._own}")
            real(self._own)

        return call

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or func is torch.Tensor.cpu:
            named = args[1] if func is torch.Tensor.cuda and len(args) > 1 else kwargs.pop("device", None)
            func, args = torch.Tensor.to, (args[0], func.__name__ if named is None else named)
        positional = func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device)
        asked = args[1] if positional else kwargs.get("device")
        if asked is None:
            return func(*args, **kwargs)
        if positional:
            args = (args[0], self.place(asked), *args[2:])
        else:
            kwargs["device"] = self.place(asked)
        result = func(*args, **kwargs)
        if self.device.is_host and isinstance(result, torch.Tensor):
            return _kept_apart(result, args[0] if func is torch.Tensor.to else None, _as_cuda(asked) is not None)
        return result


def _kept_apart(result: torch.Tensor, source: Any, on_device: bool) -> torch.Tensor:
    """A real transfer copies. Without that, a script would compare a damaged buffer with itself."""
    if result is source and getattr(source, _ON_DEVICE, False) != on_device:
        result = result.clone()
    if on_device:
        setattr(result, _ON_DEVICE, True)
    return result


def map_start(
    backend: str, lazy: bool, devices: DeviceMapping | None, note: Note, on_started: Callable[[], None]
) -> None:
    """The default group always gets `backend`: a report must never name a library that the script went around."""
    init, new_group = dist.init_process_group, dist.new_group

    def use_backend(arguments: dict[str, Any]) -> None:
        if str(arguments.get("backend")).lower() != backend.lower():
            note(f"backend {arguments.get('backend') or 'left to torch'} -> {backend}")
            arguments["backend"] = backend

    def use_device(arguments: dict[str, Any]) -> None:
        if arguments.get("device_id") is None:
            return
        device = devices.place(arguments["device_id"]) if devices else arguments["device_id"]
        if lazy or str(device) == "cpu":
            note("device_id dropped")
            device = None
        arguments["device_id"] = device

    @wraps(init)
    def start(*args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(init).bind(*args, **kwargs).arguments
        use_backend(arguments)
        use_device(arguments)
        if lazy and arguments.get("pg_options") is None:
            arguments |= lazy_start_arguments(backend)
        with as_local_rank(devices.device) if devices else nullcontext():
            init(**arguments)
        on_started()

    @wraps(new_group)
    def subgroup(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(new_group).bind(*args, **kwargs).arguments
        if arguments.get("backend") == "nccl":  # a Gloo group beside it is the script's own business
            use_backend(arguments)
        use_device(arguments)
        return new_group(**arguments)

    dist.init_process_group, dist.new_group = start, subgroup
