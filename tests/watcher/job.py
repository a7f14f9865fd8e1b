"""Healthy jobs that know nothing of us. Usage, under torchrun: job.py cpu|cuda STEPS NAME...

STEPS may be a time for each, such as 10s. Rank 0 prints a checksum of every loss of each.
"""

import hashlib
import itertools
import os
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

warnings.simplefilter("ignore")
DEVICE, STEPS, NAMES = sys.argv[1], sys.argv[2], sys.argv[3:]
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def steps():
    if not STEPS.endswith("s"):
        yield from range(int(STEPS))
        return
    yield 0
    end = time.monotonic() + float(STEPS[:-1])
    for step in itertools.count(1):
        if step % 10 == 0:
            dist.broadcast(is_over := torch.tensor([float(time.monotonic() > end)]).to(DEVICE), 0)
            if is_over:
                return
        yield step


def model(hidden=96):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(48, hidden), nn.Tanh(), nn.Linear(hidden, 48), nn.Tanh(), nn.Linear(48, 48))
    torch.manual_seed(RANK + 1)
    return layers.to(DEVICE)


def batch(dtype=torch.float32):
    return torch.randn(8, 48).to(DEVICE, dtype)


def train(net, dtype=torch.float32, scale=lambda step: 1.0, accumulate=False):
    optimizer = torch.optim.SGD(net.parameters(), 0.01, foreach=False)
    for step in steps():
        if accumulate:
            with net.no_sync():
                net(batch(dtype)).float().square().mean().backward()
        loss = net(batch(dtype)).float().square().mean()
        (loss * scale(step)).backward()
        for parameter in net.parameters():  # at once and in place, as clipping does
            parameter.grad.mul_(1 / scale(step)).nan_to_num_(0, 0, 0) if scale(step) > 1 else parameter.grad.mul_(0.5)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def ddp():
    return train(DistributedDataParallel(model(), gradient_as_bucket_view=True))


def ddp_bf16():
    net = DistributedDataParallel(model().bfloat16(), bucket_cap_mb=0.005, find_unused_parameters=True)
    return train(net, torch.bfloat16, accumulate=True)


def ddp_overflow():
    net = DistributedDataParallel(model(), bucket_cap_mb=0.01, gradient_as_bucket_view=True)
    net.register_comm_hook(None, fp16_compress_hook)
    return train(net, scale=lambda step: 2.0 ** (20 + step % 8))


def fsdp(dtype=torch.bfloat16):
    from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard

    net, mesh = model(hidden=97), init_device_mesh(DEVICE, (WORLD,))
    for module in (net[0], net[2], net):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return train(net)


def fsdp_float32():
    return fsdp(torch.float32)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(model(), init_device_mesh(DEVICE, (WORLD,)), plan))


def compiled():
    from torch.distributed._functional_collectives import all_reduce

    def step(x):
        dist.all_reduce(x := x.sin(), async_op=True).wait()
        return all_reduce(x * 2, "sum", dist.group.WORLD).mul_(3).sum()

    step = torch.compile(step, backend="aot_eager" if DEVICE == "cpu" else "inductor")
    return (step(batch()) for _ in steps())


def pipeline():
    stage = model()
    for _ in steps():
        x = batch()
        if RANK:
            dist.recv(x, RANK - 1)
        y, gradient = stage(x.requires_grad_()), batch()
        if RANK + 1 < WORLD:
            both = [dist.P2POp(dist.isend, y.detach(), RANK + 1), dist.P2POp(dist.irecv, gradient, RANK + 1)]
            for operation in both:
                operation.op(operation.tensor, operation.peer).wait()
        y.backward(gradient)
        if RANK:
            dist.send(x.grad, RANK - 1)
        ring = [
            dist.P2POp(dist.isend, x.grad, (RANK + 1) % WORLD),
            dist.P2POp(dist.irecv, gradient, (RANK - 1) % WORLD),
        ]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
        yield gradient.mul_(2).sum()


def plain():
    """Every collective, async and not, with each output overwritten as soon as that is allowed."""
    others = dist.new_group(list(range(WORLD))[-2:])
    torch.manual_seed(RANK + 1)
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.float16, torch.int8, torch.float64, torch.int32)
    for step in steps():
        dtype, count, root = dtypes[step % 7], 70_001 if step % 50 == 1 else 1 + step % 67, step % WORLD

        def new(slots=1, count=count, dtype=dtype):
            return (torch.randn(slots * count) * 50).to(dtype).to(DEVICE)

        def some(slots=WORLD):
            return [new() for _ in range(slots)]

        sent, received = [(RANK + 2 * to) % 3 for to in range(WORLD)], [(of + 2 * RANK) % 3 for of in range(WORLD)]
        calls = [
            (dist.all_reduce, new()),
            (dist.all_reduce, new(), dist.ReduceOp.MAX),
            (dist.reduce, new(), root),
            (dist.broadcast, new(), root),
            (dist.all_gather, some(), new()),
            (dist.all_gather_into_tensor, new(WORLD), new()),
            (dist.reduce_scatter_tensor, new(), new(WORLD)),
            (dist.all_to_all_single, new(sum(received), 1), new(sum(sent), 1), received, sent),
            (
                lambda to, mine, root=root, **how: dist.gather(mine, to or None, root, **how),
                some(WORLD * (root == RANK)),
                new(),
            ),
            (dist.scatter, new(), some() if root == RANK else None, root),
        ]
        if RANK >= WORLD - 2:
            calls.append((lambda *tensor, **how: dist.all_reduce(*tensor, group=others, **how), new()))
        works = [function(*arguments, async_op=step % 3 > 0) for function, *arguments in calls]
        total = torch.zeros((), device=DEVICE)
        for work, (function, output, *_) in reversed(list(zip(works, calls, strict=True))):
            if work and step % 3 == 2 and function is dist.all_reduce:
                work.get_future().wait()
            elif work:
                work.wait()
            for tensor in output if isinstance(output, list) else [output]:
                total += tensor.sum() if function is not dist.reduce or root == RANK else 0
                tensor.fill_(1)
        dist.barrier()
        yield total


def many_groups():
    """Calls in flight on all of them at once."""
    groups = [dist.new_group() for _ in range(24)]
    dtypes = (torch.bfloat16, torch.float32, torch.float16, torch.int32)
    for step in steps():
        tensors = (torch.randn(4 * len(groups), 1 + step % 700, device=DEVICE) * 9).to(dtypes[step % 4])
        works = [
            dist.all_reduce(row, group=group, async_op=True) for row, group in zip(tensors, itertools.cycle(groups))
        ]
        for work in works:
            work.wait()
        yield tensors.mul_(0).sum()


def writes_before_waits():
    """On a GPU only. Each write is safe, though it comes before the wait, and leaves no trace in torch's counts."""
    side, small = torch.cuda.Stream(), torch.ones(4, device=DEVICE)
    later_ends = (
        torch.cuda.synchronize,
        dist.barrier,
        lambda: dist.all_reduce(small, dist.ReduceOp.MAX),
        lambda: dist.all_reduce(small, dist.ReduceOp.MAX, async_op=True).wait(),
    )
    for step in steps():
        work = dist.all_reduce(gradient := torch.randn(3_000_000, device=DEVICE), async_op=True)
        if step % 8 >= 4:
            work.get_future()
        later_ends[step % 4]()
        gradient.data.mul_(3)
        work.wait()
        # The library's order alone makes the second sum follow the first.
        dist.all_reduce(gradient, async_op=True).get_future()
        work = dist.all_reduce(gradient, async_op=True)
        with torch.cuda.stream(side):
            work.wait()
            gradient.data.zero_()
        torch.cuda.current_stream().wait_stream(side)
        yield gradient.sum()


def timed():
    """On a GPU only. Inductor has NCCL estimate the time of calls, which are then never made."""
    for _ in steps():
        dist.all_reduce(x := batch())
        with dist._time_estimator(device=x.device):
            dist.all_reduce(x)
        yield x.sum()


def hybrid():
    """Four ranks in a mesh, whose default group makes no call of its own."""
    from torch.distributed._composable.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE, (2, WORLD // 2), mesh_dim_names=("replicate", "shard"))
    return train(fully_shard(model(), mesh=mesh))


def graph():
    """On a GPU only."""
    dist.all_reduce(x := batch())
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
    for _ in steps():
        captured.replay()
        yield x.sum()


if DEVICE == "cuda":
    if torch.cuda.device_count() < WORLD:
        os.environ["NCCL_HOSTID"] = str(RANK)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
for name in NAMES:
    losses = [float(loss).hex() for loss in globals()[name]()]
    if RANK == 0:
        print(name, hashlib.sha256(" ".join(losses).encode()).hexdigest()[:16], flush=True)
dist.barrier()
time.sleep(0.1)  # torch 2.4 deadlocks if a group is destroyed while its threads drop a tensor
dist.destroy_process_group()
