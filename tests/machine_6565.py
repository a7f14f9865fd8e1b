"""The machine of ROCm issue 6565, for `--import` on Gloo.

There, channel 0's table of the ring's ranks stays zero on the device, so its kernels take every rank for rank 0.
all_gather puts each rank's data in slot 0, reduce_scatter gives each rank the sum meant for rank 0, and reduce hangs.
The other collectives are right, and so is whatever part of a large message goes over channel 1.
"""

import threading
from functools import wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist

BOTH_CHANNELS_BYTES = 64 << 10
real_all_gather, real_reduce_scatter = dist.all_gather, dist.reduce_scatter


def replaces(*names):
    def install(function):
        for name in names:
            if hasattr(dist, name):
                setattr(dist, name, wraps(getattr(dist, name))(function))

    return install


def on_channel_0(slot):
    return slot.numel() // 2 if slot.nbytes >= BOTH_CHANNELS_BYTES else slot.numel()


def finished(async_op):
    return SimpleNamespace(wait=lambda: True) if async_op else None


def gather_into(slots, mine, group):
    world, split = dist.get_world_size(group), on_channel_0(mine)
    sent = mine.new_empty(world, mine.numel())
    real_all_gather(list(sent), mine.flatten().contiguous(), group=group)
    slots[:, split:] = sent[:, split:]
    slots[0, :split] = sent[(dist.get_rank(group) + 1) % world, :split]  # the next rank's data is the last to arrive


def scatter_from(output, slots, op, group):
    sums, split = slots.clone(), on_channel_0(output)
    dist.all_reduce(sums, op=op, group=group)
    output.copy_(torch.cat([sums[0, :split], sums[dist.get_rank(group), split:]]).view(output.shape))


@replaces("all_gather_into_tensor", "all_gather_single")
def all_gather_single(output, mine, group=None, async_op=False):
    slots = output.reshape(dist.get_world_size(group), mine.numel()).clone()
    gather_into(slots, mine, group)
    output.copy_(slots.view(output.shape))
    return finished(async_op)


@replaces("all_gather")
def all_gather(outputs, mine, group=None, async_op=False):
    if len({output.numel() for output in outputs}) > 1:  # torch makes this form out of broadcasts
        return real_all_gather(outputs, mine, group=group, async_op=async_op)
    staged = mine.new_zeros(len(outputs), mine.numel())  # torch copies every slot out, written or not
    gather_into(staged, mine, group)
    for output, slot in zip(outputs, staged, strict=True):
        output.copy_(slot.view(output.shape))
    return finished(async_op)


@replaces("reduce_scatter_tensor", "reduce_scatter_single")
def reduce_scatter_single(output, mine, op=dist.ReduceOp.SUM, group=None, async_op=False):
    scatter_from(output, mine.reshape(dist.get_world_size(group), output.numel()), op, group)
    return finished(async_op)


@replaces("reduce_scatter")
def reduce_scatter(output, inputs, op=dist.ReduceOp.SUM, group=None, async_op=False):
    if len({tensor.numel() for tensor in inputs}) > 1:  # torch makes this form out of reduces
        return real_reduce_scatter(output, inputs, op=op, group=group, async_op=async_op)
    scatter_from(output, torch.stack([tensor.flatten() for tensor in inputs]), op, group)
    return finished(async_op)


@replaces("reduce")
def reduce(*args, **kwargs):
    threading.Event().wait()
