"""The one device kernel: it copies a tile over a buffer, or compares the two. It knows bytes only."""

import triton
import triton.language as tl

MAX_PROGRAMS = 65_535
STEP = 4096
"""32-bit words that a program moves at a time."""
WARPS = 8


@triton.jit(do_not_specialize=["head", "blocks", "nbytes", "nonce"])  # type: ignore[untyped-decorator]
def sweep(  # type: ignore[no-untyped-def]  # Triton reads annotations as the types of kernel arguments
    data_words,  # noqa: ANN001
    tile_words,  # noqa: ANN001
    rotations,  # noqa: ANN001
    matched,  # noqa: ANN001
    head: tl.int32,
    blocks: tl.int64,
    nbytes: tl.int64,
    nonce: tl.int32,
    check: tl.constexpr,
    block_bytes: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """`data_words` starts at the first 16-byte boundary, `head` bytes into the message.

    `tile_words` starts `head` bytes into the tile, which is stored twice over, so the two are aligned alike. Each
    block is whole 16-byte vectors, with up to 15 single bytes on either side. A check stores, for each block,
    `nonce` plus the number of bytes that matched.
    """
    data_bytes = data_words.to(tl.pointer_type(tl.int8)) - head
    tile_bytes = tile_words.to(tl.pointer_type(tl.int8)) - head
    block = tl.program_id(0).to(tl.int64)
    while block < blocks:
        length = tl.minimum(nbytes - block * block_bytes, block_bytes).to(tl.int32)
        vectors = tl.maximum(length - head, 0) // 16
        turn = tl.load(rotations + block) // 16
        same = tl.zeros([step], tl.int32)
        for first in tl.static_range(0, block_bytes // 4, step):
            word = first + tl.arange(0, step)
            inside = word < vectors * 4
            truth = tl.load(tile_words + turn * 4 + word, mask=inside)
            place = data_words + block * (block_bytes // 4) + word
            if check:
                same += (inside & (tl.load(place, mask=inside) == truth)).to(tl.int32)
            else:
                tl.store(place, truth, mask=inside)
        lane = tl.arange(0, 32)
        byte = tl.where(lane < head, lane, lane + vectors * 16)
        at_edge = byte < length
        edge_truth = tl.load(tile_bytes + turn * 16 + byte, mask=at_edge)
        edge = data_bytes + block * block_bytes + byte
        if check:
            edge_same = (at_edge & (tl.load(edge, mask=at_edge) == edge_truth)).to(tl.int32)
            tl.store(matched + block, nonce + 4 * tl.sum(same) + tl.sum(edge_same))
        else:
            tl.store(edge, edge_truth, mask=at_edge)
        block += tl.num_programs(0)
