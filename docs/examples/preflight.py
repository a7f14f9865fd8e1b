"""A job that checks its process group before it trusts it. Run under torchrun."""

import torch.distributed as dist

import collective_truth

dist.init_process_group("gloo")
outcome = collective_truth.check()  # raises on every rank unless the verdict is clean
print(f"rank {dist.get_rank()}: {outcome.verdict}, {outcome.passed} cases")
dist.destroy_process_group()
