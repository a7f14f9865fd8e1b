"""A third party's backend, registered through torch.distributed's own API. It sends everything through the store."""

import torch
import torch.distributed as dist


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class StoreGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, world: int, timeout: object) -> None:
        super().__init__(rank, world)
        self.store, self.me, self.world, self.calls = store, rank, world, 0

    def exchange(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        self.calls += 1
        self.store.set(f"{self.calls}/{self.me}", b"=" + tensor.view(torch.uint8).numpy().tobytes())
        received = (bytearray(self.store.get(f"{self.calls}/{rank}")[1:]) for rank in range(self.world))
        return [torch.frombuffer(content, dtype=tensor.dtype) for content in received]

    def allgather(self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], options: object = None) -> Done:
        for output, piece in zip(outputs[0], self.exchange(inputs[0]), strict=True):
            output.copy_(piece)
        return Done()

    def allreduce(self, tensors: list[torch.Tensor], options: dist.AllreduceOptions) -> Done:
        if options.reduceOp != dist.ReduceOp.SUM:
            raise NotImplementedError("only SUM is implemented")
        tensors[0].copy_(sum(self.exchange(tensors[0])))
        return Done()

    def getBackendName(self) -> str:
        return "store"


dist.Backend.register_backend("store", StoreGroup, devices=["cpu"])
