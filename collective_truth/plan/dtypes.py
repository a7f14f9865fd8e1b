"""The element types and reduction ops that cases may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    name: str
    """As torch spells it."""
    itemsize: int
    kind: str
    """bool, int, uint, float or complex."""
    precision: int
    """Every whole number below 2**precision is exact in this type."""

    @property
    def floating(self) -> bool:
        return self.kind in ("float", "complex")


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "bool", 1),
        DType("int8", 1, "int", 7),
        DType("uint8", 1, "uint", 8),
        DType("int32", 4, "int", 31),
        DType("uint32", 4, "uint", 32),
        DType("int64", 8, "int", 63),
        DType("uint64", 8, "uint", 64),
        DType("float16", 2, "float", 11),
        DType("bfloat16", 2, "float", 8),
        DType("float32", 4, "float", 24),
        DType("float64", 8, "float", 53),
        DType("complex64", 8, "complex", 24),
        DType("float8_e4m3fn", 1, "float", 4),
        DType("float8_e5m2", 1, "float", 3),
    )
}

FNUZ_NAMES = {"float8_e4m3fn": "float8_e4m3fnuz", "float8_e5m2": "float8_e5m2fnuz"}
"""What torch and ml_dtypes call each float8 type in the FNUZ encoding, in which RCCL reads it on many GPUs."""
OCP_GPUS, OCP_FROM = ("gfx95", "gfx12"), (2, 26)
"""On these AMD GPUs, RCCL of this version or later reads float8 as OCP. Anywhere else a build may read it as FNUZ."""

DTYPE_ALIASES = {
    **{"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"},
    # With torch's meanings.
    **{"half": "float16", "float": "float32", "double": "float64", "cfloat": "complex64"},
    **{"int": "int32", "long": "int64"},
}

_WHOLE = ("bool", "int", "uint")
_ORDERED = (*_WHOLE, "float")

# Op -> the kinds of dtype on which it has a meaning.
OPS = {
    "sum": (*_ORDERED, "complex"),
    "avg": ("int", "uint", "float", "complex"),
    "product": _ORDERED,
    "min": _ORDERED,
    "max": _ORDERED,
    "band": _WHOLE,
    "bor": _WHOLE,
    "bxor": _WHOLE,
    "premul_sum": ("float",),
}

PREMUL_SCALE = 2


def has_exact_truth(dtype: DType, op: str, world: int) -> bool:
    """Whether every correct library must give the same answer, at this world size."""
    if dtype.kind not in OPS[op]:
        return False
    if op != "avg":
        return True
    if dtype.floating:
        # A library may multiply by 1/world in this type, where it must not be a denormal.
        return dtype.name != "float8_e4m3fn" or world <= 64
    # Whole-number shares are multiples of the world size, and need two bits to spare.
    return dtype.precision - (world - 1).bit_length() >= 2
