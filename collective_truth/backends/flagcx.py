"""FlagCX, through its torch plugin. A vendor library runs underneath in every mode, so its settings apply too."""

from collective_truth.backends.base import Backend
from collective_truth.backends.flagcx_log import read_flagcx_log
from collective_truth.backends.nccl import NCCL
from collective_truth.backends.rccl import RCCL

FLAGCX = Backend(
    name="flagcx",
    title="FlagCX",
    torch_backend="flagcx",
    device=None,
    imports=("flagcx",),
    prefixes=("FLAGCX_", "HCCL_", "ECCL_", *RCCL.prefixes),
    observable=rf"FLAGCX_(USE_(HETERO|HOST)_COMM|CLUSTER_SPLIT_LIST|P2P_DISABLE)|{RCCL.observable}",
    debug_variables={"FLAGCX_DEBUG": "INFO", "FLAGCX_DEBUG_SUBSYS": "INIT,ENV,NET,P2P,COLL", **NCCL.debug_variables},
    debug_file_variables={"flagcx": "FLAGCX_DEBUG_FILE", **NCCL.debug_file_variables},
    read_log=read_flagcx_log,
    must_prove_itself=True,
    can_start_eagerly=False,
    loopback={
        "FLAGCX_SOCKET_IFNAME": "lo",
        "FLAGCX_SOCKET_FAMILY": "AF_INET",
        "FLAGCX_IB_DISABLE": "1",
        "FLAGCX_FORCE_NET_SOCKET": "1",
        **NCCL.loopback,
    },
    host_id_variables=("FLAGCX_HOSTID", *NCCL.host_id_variables),
    conf_files=tuple(dict.fromkeys(("~/.flagcx.conf", "/etc/flagcx.conf", *NCCL.conf_files, *RCCL.conf_files))),
    libraries=r"lib(flagcx|[nrhe]ccl)\.so",
    refusals=(
        r"data type is not supported for FlagCX process group",
        r"Cannot use ReduceOp\.\w+ with (FlagCX|boolean inputs)",
        r"Unhandled ReduceOp",
        r"Float8 dtypes are not currenl?tl?y supported",
        r"flagcx only support same size",
        r"All input and output tensors must be the same size",
        r"Tensors must be non-overlapping and dense",
        # The rest are only in a log: the exception gives a result code and no reason.
        r"Unsupported reduction operation \d+",
        r"Unsupported data type \d+",
        r"Unsupported communication operation \d+ since cluster count",
        *NCCL.refusal_codes,
    ),
    refusal_codes=NCCL.refusal_codes,
)
