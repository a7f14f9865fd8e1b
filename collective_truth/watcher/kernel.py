"""The digest of `digest.py` on a GPU. Each program reads one block once, and writes its row to the host's memory."""

import triton
import triton.language as tl

WARPS = 4
STEP = 8
"""Rows of a block that are loaded at a time."""
WORDS = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
VALUES = {"float16": tl.float16, "bfloat16": tl.bfloat16, "float32": tl.float32, "float64": tl.float64}


@triton.jit  # type: ignore[untyped-decorator]
def _block(  # type: ignore[no-untyped-def]  # Triton reads annotations as the types of kernel arguments
    data,  # noqa: ANN001
    length,  # noqa: ANN001
    weights,  # noqa: ANN001
    out,  # noqa: ANN001
    ticket,  # noqa: ANN001
    value: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    lanes: tl.constexpr,
    step: tl.constexpr,
    whole: tl.constexpr,
) -> None:
    column, row = tl.arange(0, columns), tl.arange(0, step)
    width: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    sign_bits = tl.load(weights + rows + columns + column)
    bits, linear = tl.zeros([columns], tl.int64), tl.zeros([columns], tl.int64)
    total, squares = tl.zeros([columns], tl.float64), tl.zeros([columns], tl.float64)
    peak = tl.zeros([columns], tl.float64)
    first = tl.zeros([], tl.int32)
    while first * columns < length:
        place = (first + row)[:, None] * columns + column[None, :]
        word = tl.load(data + place) if whole else tl.load(data + place, mask=place < length, other=0)
        wide, weight = word.to(tl.int64), tl.load(weights + first + row).to(tl.uint32).to(tl.int64)[:, None]
        if width == 64:
            linear += tl.sum(wide * weight, 0)
            wide = wide ^ ((wide >> 32) & 0xFFFFFFFF)
        elif value is not None:
            wide = wide & ((1 << width) - 1)
        bits += tl.sum(wide * weight, 0)
        if value is None:
            peak = tl.maximum(peak, tl.max(tl.abs(word.to(tl.float64)), 0))
        else:
            signs = (sign_bits >> first).to(tl.int32)[None, :] >> row[:, None] << 31
            if width == 64:
                number = tl.where(signs != 0, -word.to(value, bitcast=True), word.to(value, bitcast=True))
            else:
                if value == tl.float16:
                    single = word.to(value, bitcast=True).to(tl.float32).to(tl.int32, bitcast=True)
                else:
                    single = word.to(tl.int32) << (32 - width)
                number = (single ^ signs).to(tl.float32, bitcast=True)
            signed = number.to(tl.float64)
            total += tl.sum(signed, 0)
            squares += tl.sum(signed * signed, 0)
            peak = tl.maximum(peak, tl.max(tl.abs(number), 0).to(tl.float64))
        first += step
    column_weight = tl.load(weights + rows + column)
    bits_word = tl.sum(bits * column_weight)
    lane = tl.arange(0, lanes)
    if value is not None:
        total_words = tl.sum(tl.reshape(total, [columns // lanes, lanes]), 0).to(tl.int64, bitcast=True)
    elif width == 64:
        total_words = tl.sum(tl.reshape(linear * column_weight, [columns // lanes, lanes]), 0)
    else:
        total_words = tl.sum(tl.reshape(bits * column_weight, [columns // lanes, lanes]), 0)
    squares_word, peak_word = tl.sum(squares).to(tl.int64, bitcast=True), tl.max(peak).to(tl.int64, bitcast=True)
    tl.store(out, bits_word)
    tl.store(out + 1, squares_word)
    tl.store(out + 2, peak_word)
    tl.store(out + 3 + lane, total_words)
    seal = bits_word + 3 * squares_word + 5 * peak_word + tl.sum((7 + 2 * lane) * total_words)
    tl.store(out + 3 + lanes, seal + ticket)


@triton.jit(do_not_specialize=["address", "elements", "ring", "ticket"])  # type: ignore[untyped-decorator]
def digest(  # type: ignore[no-untyped-def]
    address: tl.int64,
    elements: tl.int64,
    weights,  # noqa: ANN001
    ring: tl.int64,
    ticket: tl.int64,
    word: tl.constexpr,
    value: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    lanes: tl.constexpr,
    step: tl.constexpr,
    ring_rows: tl.constexpr,
) -> None:
    """The grid is the blocks of a slot by the slots, each of so many `elements`.

    Rows take consecutive tickets. A last word ties a row's others to its ticket, so the host can tell with no event and
    no fence that all of it has arrived.
    """
    block, slot = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    start = address + (slot * elements + block * (rows * columns)) * (word.primitive_bitwidth // 8)
    length = tl.minimum(elements - block * (rows * columns), rows * columns).to(tl.int32)
    own = ticket + slot * tl.num_programs(0) + block
    out = (ring + own % ring_rows * (8 * (lanes + 4))).to(tl.pointer_type(tl.int64))
    if (start % 16 == 0) & (length == rows * columns):
        aligned = tl.multiple_of(start.to(tl.pointer_type(word)), 16)
        _block(aligned, length, weights, out, own, value, rows, columns, lanes, step, True)
    else:
        _block(start.to(tl.pointer_type(word)), length, weights, out, own, value, rows, columns, lanes, step, False)
