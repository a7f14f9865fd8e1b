"""Small jobs that use collectives as DeepSpeed, Megatron-LM, torchtitan and others do. `scenes.py` runs them.

In a `wrong_` scene the library gives the job wrong data. A `healthy_` scene checks its own results.
"""

import sys
import threading
import time
import types
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import distributed_c10d as c10d

MAX = dist.ReduceOp.MAX
_damages = []
_libraries = []


def install_faulty_library():
    """Has the library's own waits do the damage. This comes before `watch` wraps them, so it lies below `watch`."""
    real_wait, real_wait_tensor = dist.Work.wait, torch.ops._c10d_functional.wait_tensor.default

    def with_damage(result):
        for damage in _damages:
            damage()
        return result

    def wait_tensor(tensor):
        real_wait_tensor._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor)
        for damage in _damages:
            damage(tensor)
        return tensor

    dist.Work.wait = lambda *args: with_damage(real_wait(*args))
    _libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
    _libraries[-1].impl("wait_tensor", wait_tensor, "CPU")


@contextmanager
def damaged(damage, where=True):
    """A functional call's damage is given the output. It must write through `.data`, as a library leaves no trace."""
    _damages[:] = [damage] if where else []
    yield
    _damages.clear()


def right_sums(calls=40, group=None, elements=1000):
    for _ in range(calls):
        dist.all_reduce(torch.ones(elements), group=group)


def wait_until_complete(work):
    """Learns of the end in a way that `watch` cannot see."""
    is_completed = getattr(dist.Work.is_completed, "__wrapped__", dist.Work.is_completed)
    while not is_completed(work):
        time.sleep(0.002)


def group_with_its_own_store(name, place, size):
    """As frameworks for reinforcement learning make one, to send new weights to their engines."""
    store = dist.PrefixStore("sync", dist.FileStore(str(Path(name).absolute()), size))
    group, _ = c10d._new_process_group_helper(size, place, [], "gloo", store, "sync", timeout=c10d.default_pg_timeout)
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


# DeepSpeed


def wrong_overflow_flag_lost(rank, world):
    right_sums()
    flag = torch.tensor([200 * rank], dtype=torch.uint8)
    with damaged(flag.data.zero_):
        dist.all_reduce(flag, MAX)


def wrong_largest_gradient(rank, world):
    right_sums()
    norm = torch.tensor(1.0 + rank)
    with damaged(lambda: norm.data.fill_(1.0)):
        dist.all_reduce(norm, MAX)


def wrong_in_gathers_of_which_only_the_last_is_waited_for(rank, world):
    for _ in range(20):
        outputs = [torch.empty(world * 500) for _ in range(2)]
        first, last = (dist.all_gather_into_tensor(each, torch.ones(500), async_op=True) for each in outputs)
        wait_until_complete(first)
        outputs[0].data.zero_()
        last.wait()


def wrong_initial_weights_on_the_root(rank, world):
    weights = torch.randn(3000)
    with damaged(lambda: weights.data[5:9].zero_(), rank == 1):
        dist.broadcast(weights, 1)
    right_sums()


def wrong_shard_after_its_gather(rank, world):
    shard = torch.randn(500)
    with damaged(shard.data.neg_, rank == 0):
        dist.all_gather_into_tensor(torch.empty(world * 500), shard)


def wrong_in_steps_that_overflow(rank, world):
    for step in range(20):
        gradients = torch.randn(3000).half()
        gradients[0] = torch.inf if step % 4 == 0 else 1
        with damaged(gradients.data[1:].zero_, step % 4 == 0):
            dist.all_reduce(gradients)


def wrong_in_its_own_all_reduce_for_inference(rank, world):
    right_sums()
    torch.ops.deepspeed.inference_all_reduce_(torch.ones(100))


def healthy_gathers_of_which_only_the_last_is_waited_for(rank, world):
    parameters = [torch.nn.Parameter(torch.empty(0)) for _ in range(4)]
    outputs = [torch.empty(world * 500) for _ in parameters]
    works = [dist.all_gather_into_tensor(each, torch.ones(500), async_op=True) for each in outputs]
    works[-1].wait()
    dist.barrier()
    for parameter, output in zip(parameters, outputs, strict=True):
        parameter.data = output.narrow(0, 0, 900).view(30, 30).data
        assert parameter.data.mul_(2).sum() == 1800


def healthy_gradient_scaled_through_data(rank, world):
    gradient = torch.ones(3000)
    work = dist.all_reduce(gradient, async_op=True)
    dist.barrier()
    gradient.data.div_(world)
    work.wait()
    assert (gradient == 1).all()


def healthy_parameter_partitioned_before_the_wait(rank, world):
    parameter = torch.full([2_000_000], float(rank))
    work, whole = dist.broadcast(parameter, 0, async_op=True), parameter.data
    wait_until_complete(work)
    parameter.data = torch.empty(0)
    work.wait()
    assert not whole.any()


def healthy_gather_into_views_in_place(rank, world):
    flat = torch.full([world * 500], float(rank))
    partitions = [flat.narrow(0, each * 500, 500) for each in range(world)]
    dist.all_gather(partitions, partitions[rank], async_op=True).wait()
    assert flat[-1] == world - 1


def healthy_overflow_flags_and_infinite_norms(rank, world):
    for value in (torch.tensor([rank], dtype=torch.uint8), torch.tensor(torch.inf if rank else -0.0)):
        dist.all_reduce(value, MAX)
        assert value > 0
    dist.all_reduce(is_done := torch.tensor([rank == 0]), dist.ReduceOp.MIN)
    assert not is_done


def healthy_weights_transposed_on_one_rank(rank, world):
    weights = torch.arange(12.0).view(3, 4) if rank == 0 else torch.empty(4, 3).t()
    dist.broadcast(weights, 0)
    assert weights.sum() == 66


# Megatron-LM


def wrong_bucket_while_the_next_is_filled(rank, world):
    right_sums()
    buckets = torch.ones(2, 3000)
    work = dist.all_reduce(buckets[0], async_op=True)
    buckets[1].add_(1)
    with damaged(buckets.data[0].zero_):
        work.wait()


def wrong_bfloat16_share_in_a_wide_group(rank, world):
    """It needs four ranks. Sums of the same kind in pairs are checked in full, and must not vouch for it."""
    pair = [dist.new_group([first, first + 1]) for first in range(0, world, 2)][rank // 2]
    for _ in range(40):
        dist.all_reduce(torch.randn(4096).bfloat16(), group=pair)
    right_sums()
    activations = (torch.randn(4096) / (4 if rank == 0 else 1)).bfloat16()
    dist.broadcast(lost := activations.clone(), 0)
    with damaged(lambda: activations.data.sub_(lost)):
        dist.all_reduce(activations)


def wrong_coalesced_buckets(rank, world):
    buckets = torch.ones(3, 2000)
    with c10d._coalescing_manager(async_ops=True) as manager:
        for bucket in buckets:
            dist.all_reduce(bucket)
    with damaged(lambda: buckets.data[1].fill_(1)):
        manager.wait()


def wrong_activation_after_its_send(rank, world):
    activation = torch.randn(2000)
    with damaged(activation.data.zero_, rank == 0):
        (dist.recv if rank else dist.send)(activation, 1 - rank)


def wrong_in_the_embedding_group(rank, world):
    right_sums()
    embedding, gradient = dist.new_group(), torch.ones(50)
    dist.all_reduce(gradient, group=embedding, async_op=True)
    dist.barrier(embedding)
    gradient.data.zero_()


def wrong_in_one_large_call_among_small_ones(rank, world):
    right_sums(elements=10)
    gradients = torch.ones(100_000)
    dist.all_reduce(gradients, async_op=True)
    dist.barrier()
    gradients.data.zero_()


def wrong_in_an_experts_own_all_to_all(rank, world):
    right_sums()
    sys.modules["deep_ep"] = types.ModuleType("deep_ep")


def healthy_output_deallocated_after_isend(rank, world):
    activation = torch.ones(1_000_000)
    work = (dist.irecv if rank else dist.isend)(activation, 1 - rank)
    kept = activation.data
    if rank == 0:
        activation.data = torch.empty(1)
    work.wait()
    assert kept.all()


def healthy_buckets_scattered_in_place(rank, world):
    buckets = torch.ones(3, world, 700)
    works = []
    for bucket in buckets:
        bucket.add_(1)
        works.append(dist.reduce_scatter_tensor(bucket[rank], bucket.view(-1), async_op=True))
    for work in works:
        work.wait()
    assert (buckets[:, rank] == 2 * world).all()


def healthy_shared_buffer_reused_before_the_wait(rank, world):
    buffer = torch.empty(world * 500)
    work = dist.all_gather_into_tensor(buffer, torch.ones(500), async_op=True)
    dist.barrier()
    assert buffer.all()
    buffer.zero_()
    work.wait()


def healthy_storage_freed_and_taken_again(rank, world):
    bucket, shard = torch.empty(world * 500_000), torch.ones(500_000)
    work = dist.all_gather_into_tensor(bucket, shard, async_op=True)
    dist.barrier()
    assert bucket.all()
    for tensor in (bucket, shard):
        tensor.untyped_storage().resize_(0)
    bucket.untyped_storage().resize_(bucket.nbytes)
    bucket.data.zero_()
    work.wait()


def healthy_storage_shrunk_before_the_wait(rank, world):
    gradients = torch.ones(4_000_000)
    work = dist.all_reduce(gradients, async_op=True)
    wait_until_complete(work)
    gradients.untyped_storage().resize_(4)
    work.wait()


def healthy_logits_scaled_under_inference_mode(rank, world):
    with torch.inference_mode():
        logits = torch.ones(2000)
        work = dist.all_reduce(logits, async_op=True)
        dist.barrier()
        logits.mul_(0.25)
        work.wait()


# torchtitan


def wrong_maximum_of_the_logits(rank, world):
    right_sums()
    dist.all_reduce(torch.ones(()), MAX)  # the largest loss, for the log
    with damaged(lambda output: output.data.mul_(0.5)):
        functional.all_reduce(torch.rand(512, 1), "max", dist.group.WORLD).wait()


def wrong_tokens_from_the_dispatcher(rank, world):
    with damaged(lambda output: output.data[0].zero_(), rank == 1):
        functional.all_to_all_single(torch.randn(2 * world, 16), None, None, dist.group.WORLD).wait()


def wrong_in_the_last_of_a_bucket(rank, world):
    outputs = functional.all_reduce_coalesced([torch.ones(300), torch.ones(400)], "sum", dist.group.WORLD)
    with damaged(lambda output: output.data.zero_()):
        outputs[1].wait()


def wrong_on_a_replica_group_that_skips_the_dispatcher(rank, world):
    right_sums()
    gradients = torch.ones(1000)
    with damaged(gradients.data.zero_):
        dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([gradients]).wait()


def wrong_on_a_replica_group_written_in_python(rank, world):
    class Replicas(dist.ProcessGroup):
        def allreduce(self, tensors, options):
            tensors[0].zero_()
            done = torch.futures.Future()
            done.set_result(tensors)
            return torch._C._distributed_c10d._create_work_from_future(done)

        def getBackendName(self):
            return "replicas"

    dist.Backend.register_backend("replicas", lambda store, rank, size, _: Replicas(rank, size), devices=["cpu"])
    right_sums()
    dist.all_reduce(torch.ones(1000), group=dist.new_group(backend="replicas"))


def healthy_loss_over_a_split_vocabulary(rank, world):
    logits = torch.randn(4, 50)
    largest = functional.all_reduce(logits.amax(-1, keepdim=True), "max", dist.group.WORLD)
    total = functional.all_reduce((logits - largest).exp().sum(-1), "sum", dist.group.WORLD)
    assert (total.log_() >= 0).all()


def healthy_dispatch_with_no_tokens_for_one_rank(rank, world):
    sent, received = [3] + [0] * (world - 1), [3 * (rank == 0)] * world
    tokens = functional.all_to_all_single(torch.ones(3, 16), received, sent, dist.group.WORLD)
    assert tokens.mul_(2).sum() == 32 * sum(received)


def healthy_bucket_of_gathers_used_last_first(rank, world):
    outputs = functional.all_gather_into_tensor_coalesced([torch.ones(30), torch.ones(40)], dist.group.WORLD)
    for output in reversed(outputs):
        assert output.wait().mul_(3).all()


def healthy_functional_broadcast(rank, world):
    seed = functional.broadcast(torch.tensor([7 + rank]), 0, dist.group.WORLD)
    assert seed.wait().add_(1) == 8


# Others


def wrong_in_every_async_collective(rank, world):
    """It needs four ranks. What the library itself writes while a call is in flight must excuse nothing."""

    def new(slots=1):
        return torch.randn(slots * 50_000)

    def some():
        return [new() for _ in range(world)]

    def gather(outputs, async_op):
        return dist.gather(new(), outputs if rank == 0 else None, async_op=async_op)

    calls = [
        (dist.all_reduce, new()),
        (dist.reduce, new(), 0),
        (dist.broadcast, new(), 1),
        (dist.all_gather, some(), new()),
        (dist.all_gather_into_tensor, new(world), new()),
        (dist.reduce_scatter_tensor, new(), new(world)),
        (dist.all_to_all_single, new(world), new(world)),
        (dist.scatter, new(), some() if rank == 1 else None, 1),
        (gather, some()),
    ]
    for function, output, *others in calls:
        time.sleep(0.05 * (rank > 0))  # so that rank 0's call is still in flight when it returns
        work = function(output, *others, async_op=True)
        with damaged((output[0] if isinstance(output, list) else output).data.zero_, rank == 0):
            work.wait()


def healthy_compiled_bucket(rank, world):
    """Inductor reuses the second output's memory before it waits for the first."""
    coalesced, wait = torch.ops._c10d_functional.all_reduce_coalesced, torch.ops._c10d_functional.wait_tensor

    def step(x):
        first, second = coalesced([x + 1, x + 2], "sum", dist.group.WORLD.group_name)
        halved = wait(second) * 0.5
        return (halved @ halved)[0, 0] + wait(first)[0, 0]

    assert torch.compile(step)(torch.zeros(32, 32)) == 32 * world * world + world


def healthy_input_reused_after_a_barrier(rank, world):
    gradients, shard = torch.ones(world * 1000), torch.empty(1000)
    work = dist.reduce_scatter_tensor(shard, gradients, async_op=True)
    dist.barrier()
    gradients.data.zero_()
    work.wait()
    assert (shard == world).all()


def healthy_message_used_after_a_barrier(rank, world):
    activation = torch.full([100], 1.0 - rank)
    work = dist.irecv(activation, 0) if rank else dist.send(activation, 1)
    dist.barrier()
    while not activation.all():
        time.sleep(0.002)
    activation.data.mul_(2)
    if work:
        work.wait()


def healthy_functional_result_used_after_a_barrier(rank, world):
    gradients = torch.ones(1000)
    torch.ops._c10d_functional.all_reduce_(gradients, "sum", dist.group.WORLD.group_name)
    dist.barrier()
    gradients.data.div_(world)
    assert (functional.wait_tensor(gradients) == 1).all()


def healthy_result_used_after_the_future_of_a_barrier(rank, world):
    work = dist.all_reduce(gradients := torch.ones(1000), async_op=True)
    dist.barrier(async_op=True).get_future().wait()
    gradients.data.div_(world)
    work.wait()


def healthy_plain_call_that_compiled_code_waits_for(rank, world):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        work = dist.all_reduce(gradients := torch.ones(1000), async_op=True)
        functional.wait_tensor(gradients)
    gradients.data.div_(world)
    work.wait()


def healthy_lists_of_tensors(rank, world):
    right_sums(elements=100)
    for _ in range(20):
        dist.broadcast(torch.ones(100), 0)
    tensors = [torch.ones(100), torch.ones(100)]
    opts = dist.AllreduceOptions()
    dist.group.WORLD.allreduce(tensors, opts).wait()
    dist.group.WORLD.broadcast(tensors).wait()
    assert (tensors[1] == 2 * world).all()


def healthy_gather_into_scratch(rank, world):
    scratch = torch.empty(100)
    dist.all_gather([scratch] * world, torch.full([100], float(rank)))


def healthy_threads_that_send_and_receive(rank, world):
    def exchange(first):
        for number in range(first, 60, 3):
            (dist.recv if rank else dist.send)(torch.full([70_000], float(number)), 1 - rank)

    threads = [threading.Thread(target=exchange, args=[first]) for first in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def healthy_splits_that_torch_refuses(rank, world):
    right_sums(2)
    group = dist.new_group()  # a barrier on the same group might raise Gloo's error again
    with suppress(RuntimeError):
        dist.all_to_all_single(torch.ones(8), torch.ones(8), [4] * world, [40_000_000] * world, group)
        raise AssertionError("torch took these splits")


def healthy_groups_that_number_their_ranks_from_0(rank, world):
    """It needs four ranks. Both groups have one name, and ranks 0 and 1 seem to be each other's peers."""
    name, place = [("a", 0), ("b", 1), ("b", 0), ("a", 1)][rank]
    group = group_with_its_own_store(f"healthy-{name}", place, 2)
    weights = torch.full([100], float(rank))
    group.broadcast(weights, 0).wait()
    assert weights[0] == (0 if name == "a" else 2)


def wrong_in_a_group_that_numbers_its_ranks_from_0(rank, world):
    """It needs four ranks. Rank 3 is wrong, and its group calls it rank 1."""
    right_sums(2)
    if rank >= 2:
        group, weights = group_with_its_own_store("wrong", rank - 2, 2), torch.ones(100)
        with damaged(weights.data.zero_, rank == 3):
            group.broadcast(weights, 0).wait()


def wrong_on_a_gpu_group_that_torch_never_calls(rank, world):
    right_sums()
    # An engine makes its group through torch, and takes from it only the ranks.
    group = dist.ProcessGroup(dist.HashStore(), rank, world)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    dist.ProcessGroupGloo.name, name = lambda self: "nccl2", dist.ProcessGroupGloo.name
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    c10d._register_process_group("tensor-parallel", group)
    c10d._unregister_process_group("tensor-parallel")
    dist.ProcessGroupGloo.name = name


def wrong_on_a_rank_that_makes_no_call(rank, world):
    """It needs four ranks. For all we know, the last two exchange data in some way of their own."""
    pair = dist.new_group([0, 1])
    right_sums(5 if rank < 2 else 0, pair)


def healthy_calls_that_are_only_timed(rank, world):
    """Only NCCL can time a call, so `prepare` has lent Gloo those methods. What is timed writes nothing."""
    right_sums(2)
    unwritten = torch.ones(100)
    with dist._time_estimator(device=torch.device("cpu")), damaged(lambda: unwritten.data.fill_(1)):
        dist.all_reduce(unwritten)
    right_sums(2)


def healthy_future_that_is_complete_too_early(rank, world):
    """FlagCX's future is complete at once, and only `wait` waits for the result."""
    group, gradients, name = dist.new_group(), torch.ones(100), dist.ProcessGroupGloo.name
    dist.ProcessGroupGloo.name = lambda self: "flagcx"
    work = dist.all_reduce(gradients, group=group, async_op=True)
    dist.ProcessGroupGloo.name = name
    wait_until_complete(work)
    gradients.data.fill_(1)
    with damaged(lambda: gradients.data.fill_(world)):
        work.get_future().wait()
        work.wait()
    assert (gradients == world).all()


def healthy_default_group_set_directly(rank, world):
    """torchcomms makes a group around its own communicator, with a store that no other process shares."""
    shared = dist.FileStore(str(Path("communicator").absolute()), world)
    backend, store = dist.ProcessGroupGloo(shared, rank, world), dist.HashStore()
    dist.destroy_process_group()
    group = dist.ProcessGroup(store, rank, world)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    group._set_group_name("comm")
    c10d._world.pg_map[group], c10d._world.pg_names[group] = ("gloo", store), "comm"
    c10d._world.pg_group_ranks[group] = {each: each for each in range(world)}
    c10d._world.pg_backend_config[group] = "cpu:gloo"
    dist.GroupMember.WORLD = group
    right_sums(5)


def prepare():
    """Is called before any group is made."""
    install_faulty_library()
    _libraries.append(deepspeed := torch.library.Library("deepspeed", "DEF"))
    deepspeed.define("inference_all_reduce_(Tensor(a!) self) -> Tensor(a!)")
    deepspeed.impl("inference_all_reduce_", torch.Tensor.zero_, "CPU")
    dist.ProcessGroupGloo.supports_time_estimate = dist.ProcessGroupGloo._supports_time_estimate = True
    dist.ProcessGroupGloo._start_time_estimate = dist.ProcessGroupGloo._end_time_estimate = lambda backend: 0.0
