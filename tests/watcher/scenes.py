"""Small jobs, each with one point. Usage: scenes.py NAME+NAME RANKS, which forks them unless RANK is set."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import framework_scenes
import torch
import torch.distributed as dist


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.02)


def gather(rank, world):
    for _ in range(3):
        dist.all_gather([torch.empty(2000) for _ in range(world)], torch.randn(2000))


def sums(rank, world):
    for _ in range(3):
        dist.all_reduce(torch.randn(4096))


def messages(rank, world):
    for _ in range(3):
        (dist.recv if rank else dist.send)(torch.randn(2000), 1 - rank, tag=7)


def nan(rank, world):
    dist.all_reduce(torch.ones(10))
    dist.all_reduce(torch.full([10], float("nan") if rank == 1 else 1.0))


def ones(rank, world):
    dist.all_reduce(torch.full([4096], 1.5))  # one bit from a NaN


def ones_twice(rank, world):
    dist.all_reduce(total := torch.full([4096], 1.5))
    dist.all_reduce(total)


def breaks_the_store(rank, world):
    """The next default group cannot be watched."""
    sums(rank, world)
    dist.distributed_c10d._get_default_store = lambda: 1 / 0


def shared_with_another_job(rank, world):
    """Each rank is a job of its own here, and both share one group."""
    group = framework_scenes.group_with_its_own_store("shared", int(os.environ["PLACE"]), 2)
    for step in range(4):
        dist.all_reduce(total := torch.full([4], 10.0**step), group=group)
        assert total[0] == 2 * 10.0**step


def lingers(rank, world):
    """It lasts until the watcher has had time to look at it."""
    sums(rank, world)
    time.sleep(3)


def unlike_ops(rank, world):
    dist.all_reduce(torch.ones(8))
    dist.all_reduce(torch.randn(8), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    dist.all_reduce(torch.ones(8))


def unlike_sizes(rank, world):
    dist.all_reduce(torch.ones(4000 * (rank + 1)))


def unusual(rank, world):
    """What a careless watcher would take for corruption, or hang on."""
    from torch.utils.flop_counter import FlopCounterMode

    for _ in range(10):
        dist.all_reduce(torch.ones(1000))
    forgotten = torch.ones(8)
    work = dist.all_reduce(forgotten, async_op=True)  # the job never waits on it
    dist.barrier()
    forgotten.add_(rank)
    try:
        dist.all_gather([torch.empty(3)], torch.ones(3))
    except (RuntimeError, ValueError) as error:
        print("refused:", type(error).__name__)
    dist.all_reduce(torch.ones(3, 3).to_sparse())
    dist.all_reduce(torch.ones(0))
    dist.all_reduce(torch.randn(5, dtype=torch.complex64))
    dist.broadcast(torch.rand(5) > 0.5, 0)
    dist.all_reduce(torch.ones(4), group=[dist.new_group([each]) for each in range(world)][rank])
    dist.all_gather_object([None] * world, {"rank": rank})
    with torch.inference_mode():
        dist.all_reduce(torch.ones(4))
    with dist.distributed_c10d._coalescing_manager():
        dist.all_reduce(torch.ones(3))
        dist.all_reduce(torch.ones(5))
    first = dist.all_reduce(chained := torch.ones(8), async_op=True)
    time.sleep(0.2)  # as NCCL's order would see to
    dist.all_reduce(chained)
    first.wait()
    later = dist.all_reduce(torch.ones(8), async_op=True).get_future()
    later.then(lambda _: dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()).wait()
    work = dist.all_reduce(torch.ones(300_000), async_op=True)
    work.synchronize()  # which on Gloo does not wait
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(lambda _: work.wait(), range(2)))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(7, 7).double())
    with FlopCounterMode(display=False):
        model(torch.ones(7).double()).sum().backward()
    polled = torch.randn(8)
    work = dist.all_reduce(polled, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    polled.zero_()
    work.wait()
    dist.recv(torch.ones(2)) if rank else dist.send(torch.ones(2), 1)
    # Rank 1 joins this sum only after a message that rank 0 sends once it is under way.
    if rank:
        dist.recv(torch.ones(2), 0, tag=1)
    work = dist.all_reduce(torch.ones(4), async_op=True)
    if not rank:
        dist.send(torch.ones(2), 1, tag=1)
    work.wait()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def touched(rank, world):
    work = dist.all_reduce(early := torch.ones(8), async_op=True)
    framework_scenes.wait_until_complete(work)
    early.add_(rank)
    work.wait()


def buckets(rank, world):
    flat = torch.zeros(2, 4096)
    work = dist.all_reduce(flat[0].fill_(1.5), async_op=True)
    while not work.is_completed() and not rank:
        time.sleep(0.01)
    time.sleep(0.3)
    flat[1].fill_(2)  # the views share a version counter
    work.wait()


def preempted(rank, world):
    def handler(*_):
        raise ArithmeticError

    signal.signal(signal.SIGALRM, handler)
    large = torch.ones(30_000_000, dtype=torch.float16)
    dist.all_reduce(large[:1])
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        dist.all_reduce(large)
        time.sleep(5)
    except ArithmeticError:
        print("handled", flush=True)
    os._exit(0)


def refused_on_one_rank(rank, world):
    for step in range(1, 9):
        if rank and step == 2:
            with suppress(RuntimeError, ValueError):
                dist.group.WORLD.reduce(torch.ones(4), world)  # there is no such root
        dist.all_reduce(total := torch.full([4], float(step)))
        assert total.tolist() == [2 * step] * 4


def many(rank, world):
    for _ in range(400):
        dist.all_reduce(torch.ones(4))


def dies(rank, world):
    gather(rank, world)
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def pauses(rank, world):
    gather(rank, world)
    Path("paused").touch()
    wait_for("go")
    for _ in range(50):
        time.sleep(0.01)
        gather(rank, world)
    Path("finished").touch()


def main(rank, world):
    os.environ["RANK"] = str(rank)
    torch.manual_seed(rank)
    if rank == 1 and "RANK_1_HOST" in os.environ:
        socket.gethostname = lambda: os.environ["RANK_1_HOST"]
        connect = socket.create_connection
        socket.create_connection = lambda address, **how: connect(("127.0.0.1", address[1]), **how)
    if "INSIDE" in os.environ:
        import collective_truth

        collective_truth.watch(os.environ["INSIDE"])
    for name in sys.argv[1].split("+"):
        store = (
            {}
            if "MASTER_PORT" in os.environ
            else {"init_method": Path(f"store-{name}{os.environ.get('PLACE', '')}").absolute().as_uri()}
        )
        dist.init_process_group("gloo", rank=rank, world_size=world, **store)
        (globals().get(name) or getattr(framework_scenes, name))(rank, world)
        dist.barrier()
        time.sleep(0.1)  # torch 2.4 deadlocks if a group is destroyed while its threads drop a tensor
        dist.destroy_process_group()
        sys.modules.pop("deep_ep", None)


if sys.argv[1].startswith(("wrong_", "healthy_")):
    framework_scenes.prepare()
if "RANK" not in os.environ:
    world = int(sys.argv[2])
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, world)) for rank in range(world)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    sys.exit(7 * any(each.exitcode for each in ranks))
main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
