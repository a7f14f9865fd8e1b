"""What Gloo can do, and gets wrong, in the installed release of torch."""

import torch

RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

HAS_AVG = RELEASE >= (2, 8)
HAS_LIST_REDUCE_SCATTER = RELEASE >= (2, 8)
HAS_LIST_ALL_TO_ALL = RELEASE >= (2, 12)
# A real fault, which we must report: the single-tensor reduce_scatter returns the sum whatever the op.
IGNORES_REDUCE_SCATTER_OP = RELEASE < (2, 9)
# Another: a float16 sum now and then keeps one of its terms (pytorch 152300).
DROPS_FLOAT16_TERMS = RELEASE < (2, 8)


def gets_the_sum_instead(case):
    return IGNORES_REDUCE_SCATTER_OP and case.call == "reduce_scatter.single" and case.op != "sum"


def refuses(case):
    return (
        case.call == "all_gather.uneven"
        or case.dtype in ("uint32", "uint64")
        or (case.call in ("reduce_scatter.list", "reduce_scatter.uneven") and not HAS_LIST_REDUCE_SCATTER)
        or (case.call == "all_to_all.list" and not HAS_LIST_ALL_TO_ALL)
        or (case.op == "avg" and not HAS_AVG and not gets_the_sum_instead(case))
    )
