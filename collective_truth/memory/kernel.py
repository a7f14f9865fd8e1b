"""The one device kernel: it copies tiles over regions of a buffer, or compares them. It knows bytes only."""

import triton
import triton.language as tl

MAX_PROGRAMS = 65_535
LINE = 128
"""Vectors start on a boundary of this many bytes: stores that straddle cache lines are a quarter slower."""
STEP = 4096
"""32-bit words that a program moves at a time."""
WARPS = 8


@triton.jit(do_not_specialize=["stride", "nonce"])  # type: ignore[untyped-decorator]
def sweep(  # type: ignore[no-untyped-def]  # Triton reads annotations as the types of kernel arguments
    memory,  # noqa: ANN001
    tiles,  # noqa: ANN001
    rotations,  # noqa: ANN001
    matched,  # noqa: ANN001
    stride: tl.int64,
    nonce: tl.int32,
    check: tl.constexpr,
    block_bytes: tl.constexpr,
    line: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """The grid's second axis is the region; along the first, programs share out its blocks.

    A region's `head` is the bytes before its first line boundary. `tiles` holds each region's tile, turned by its
    head so that tile and data are aligned alike, and then each region's offset and size as two int64. A block is
    its head, whole 16-byte vectors, and up to 15 bytes more. A check stores, in row `region` of `matched`, `nonce`
    plus the number of bytes that matched in each block.
    """
    region = tl.program_id(1)
    table = (tiles + tl.num_programs(1) * block_bytes).to(tl.pointer_type(tl.int64))
    offset, nbytes = tl.load(table + 2 * region), tl.load(table + 2 * region + 1)
    first_line = (offset + line - 1) // line
    head = (first_line * line - offset).to(tl.int32)
    tile = tiles + region * block_bytes
    tile_words = tile.to(tl.pointer_type(tl.int32))
    data_words = memory.to(tl.pointer_type(tl.int32)) + first_line * (line // 4)
    block = tl.program_id(0).to(tl.int64)
    while block * block_bytes < nbytes:
        length = tl.minimum(nbytes - block * block_bytes, block_bytes).to(tl.int32)
        vectors = tl.maximum(length - head, 0) // 16
        turn = tl.load(rotations + block) // 16
        lane = tl.arange(0, 2 * line)
        byte = tl.where(lane < head, lane, lane + vectors * 16)
        at_edge = byte < length
        edge_truth = tl.load(tile + ((turn * 16 + byte - head) & (block_bytes - 1)), mask=at_edge)
        edge = memory + offset + block * block_bytes + byte
        if check:
            edge_same = (at_edge & (tl.load(edge, mask=at_edge) == edge_truth)).to(tl.int32)
        else:
            tl.store(edge, edge_truth, mask=at_edge)
        same = tl.zeros([step], tl.int32)
        for first in tl.static_range(0, block_bytes // 4, step):
            word = first + tl.arange(0, step)
            inside = word < vectors * 4
            # The tile wraps only between vectors, which the compiler cannot work out.
            source = tl.max_contiguous(tl.multiple_of((turn * 4 + word) & (block_bytes // 4 - 1), 4), 4)
            truth = tl.load(tile_words + source)
            place = data_words + block * (block_bytes // 4) + word
            if check:
                same += (inside & (tl.load(place, mask=inside) == truth)).to(tl.int32)
            else:
                tl.store(place, truth, mask=inside)
        if check:
            tl.store(matched + region * stride + block, nonce + 4 * tl.sum(same) + tl.sum(edge_same))
        block += tl.num_programs(0)
