"""Which environments make this process one rank of a launcher's."""

import os

import pytest

from collective_truth.conductor.launchers import outer_place

ENROOT = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
STEP = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID")}
STEP |= {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "1"}
PTY = {**STEP, "SLURM_PTY_PORT": "4000"}


@pytest.mark.parametrize(
    ("env", "world"),
    [
        (ENROOT, None),
        (ENROOT | {"TORCHELASTIC_RUN_ID": "x"}, 1),
        (ENROOT | {"WORLD_SIZE": "2"}, 2),
        (STEP, 8),
        (PTY, None),
        (PTY | ENROOT | {"WORLD_SIZE": "8"}, None),
        (PTY | ENROOT | {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"}, 2),
        (PTY | {"SLURM_TASK_PID": "this process"}, 8),
        (PTY | {"SLURM_PROCID": "3"}, 8),
    ],
)
def test_a_plain_shell_is_no_rank(env, world, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value.replace("this process", str(os.getpid())))
    place = outer_place()
    assert (place and place.world) == world
