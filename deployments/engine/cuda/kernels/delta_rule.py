"""The gated delta rule over packed chunks, which continues from each slot's state and advances it in place.

For each token and head, with a state S of [key width, value width], and a query q and a key k of unit length:

    S *= exp(log_decay);  update = beta * (v - k @ S);  S += outer(k, update);  result = q @ S / sqrt(key width)

A chunk of one token is computed just so, in float32. A longer chunk takes the chunkwise form, which does a tile of
tokens with a few matrix products: `_prepare_tiles` does all that needs no state, for every tile at once, and
`_scan_tiles` carries the state from tile to tile in registers. The columns of S are independent of each other, so
each program owns a block of them.
"""

import torch
import triton
import triton.language as tl

from deployments.engine.cuda.kernels import card
from deployments.engine.cuda.kernels.chunk_tiles import count_rows, count_tiles, locate_tile

MAX_KEY_WIDTH = 256  # a program holds whole keys, in registers and shared memory


def gated_delta_rule(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    states: torch.Tensor,
    query_starts: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """One launch if every chunk is one token, and otherwise three.

    queries and keys: [tokens, key heads, key width]. values and result: [tokens, heads, value width]. log_decay and
    beta: [tokens, heads]. states: [slots, heads, key width, value width], contiguous float32.
    """
    queries, keys, values = (_with_contiguous_rows(each) for each in (queries, keys, values))
    log_decay, beta = log_decay.contiguous(), beta.contiguous()
    (num_tokens, heads, value_width), (key_heads, key_width), num_chunks = values.shape, keys.shape[1:], len(slots)
    key_block = max(16, triton.next_power_of_2(key_width))
    key_sizes = {"HEADS": heads, "KEY_HEADS": key_heads, "KEY_WIDTH": key_width, "KEY_BLOCK": key_block}
    results = values.new_empty(values.shape)
    card.launch(
        _single_tokens,
        (heads * triton.cdiv(value_width, 32), num_chunks),
        queries, keys, values, log_decay, beta, states, results, query_starts, slots, num_chunks,
        queries.stride(0), keys.stride(0), values.stride(0),
        **key_sizes, VALUE_WIDTH=value_width, VALUE_BLOCK=32, num_warps=4,
    )  # fmt: skip
    if num_tokens == num_chunks:
        return results

    # Triton uses tensor cores for half precision from sm_80 on. Without them, only small tiles fit in registers.
    tensor_cores = values.dtype != torch.float32 and card.describe(values.device).has_tensor_cores
    tile, value_block, warps = (64 if key_block <= 128 else 32, 32, 4) if tensor_cores else (16, 16, 8)
    unit_queries, unit_keys = values.new_empty(keys.shape), values.new_empty(keys.shape)
    mixing, scores = values.new_empty(num_tokens, heads, tile), values.new_empty(num_tokens, heads, tile)
    summed_decay = values.new_empty(num_tokens, heads, dtype=torch.float32)
    prepared = unit_queries, unit_keys, mixing, scores, summed_decay
    card.launch(
        _prepare_tiles,
        (count_tiles(num_tokens, num_chunks, tile), heads),
        queries, keys, log_decay, beta, *prepared, query_starts, num_chunks, queries.stride(0), keys.stride(0),
        **key_sizes, TILE=tile, num_warps=warps,
    )  # fmt: skip
    card.launch(
        _scan_tiles,
        (heads * triton.cdiv(value_width, value_block), num_chunks),
        values, *prepared, states, results, query_starts, slots, values.stride(0),
        **key_sizes, VALUE_WIDTH=value_width, VALUE_BLOCK=value_block, TILE=tile,
        num_warps=warps, num_stages=2 if tensor_cores else 1,
    )  # fmt: skip
    return results


def _with_contiguous_rows(heads: torch.Tensor) -> torch.Tensor:
    """The kernels allow gaps between tokens, as in a slice of a wider projection, but none within a token."""
    return heads if heads.stride()[1:] == (heads.shape[2], 1) else heads.contiguous()


@triton.jit
def _locate_block(VALUE_WIDTH: tl.constexpr, VALUE_BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's chunk, head and block of columns. Consecutive programs read neighbouring parts of a state."""
    blocks: tl.constexpr = (VALUE_WIDTH + VALUE_BLOCK - 1) // VALUE_BLOCK
    return tl.program_id(1), tl.program_id(0) // blocks, tl.program_id(0) % blocks


@triton.jit
def _normalize(vectors: tl.tensor) -> tl.tensor:
    """Along the last axis, in float32, with transformers' epsilon."""
    vectors = vectors.to(tl.float32)
    return vectors * tl.rsqrt(tl.sum(vectors * vectors, len(vectors.shape) - 1, keep_dims=True) + 1e-6)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In the dtype of `left`, summed in float32. By default Triton would round float32 operands to TF32."""
    return tl.dot(left, right.to(left.dtype), input_precision="ieee")


@triton.jit(do_not_specialize=["log_decay", "beta", "query_starts", "slots", "num_chunks"])
def _single_tokens(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, log_decay: tl.tensor, beta: tl.tensor,
    states: tl.tensor, results: tl.tensor, query_starts: tl.tensor, slots: tl.tensor, num_chunks: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the chunks of one token, and leaves the others alone. A program takes a sequence's rows in turn."""
    chunk, head, block = _locate_block(VALUE_WIDTH, VALUE_BLOCK)
    start = tl.load(query_starts + chunk).to(tl.int64)
    slot = tl.load(slots + chunk).to(tl.int64)
    if (tl.load(query_starts + chunk + 1) - start != 1) | (slot < 0):
        return
    features, columns = tl.arange(0, KEY_BLOCK), block * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    in_key, in_value = features < KEY_WIDTH, columns < VALUE_WIDTH
    state_at = states + ((slot * HEADS + head) * KEY_WIDTH + features[:, None]) * VALUE_WIDTH + columns[None, :]
    in_state = in_key[:, None] & in_value[None, :]
    state = tl.load(state_at, in_state, 0.0)

    key_features = head // (HEADS // KEY_HEADS) * KEY_WIDTH + features
    for row in range(count_rows(slots, num_chunks, chunk)):
        token = start + row
        query = _normalize(tl.load(queries + token * query_stride + key_features, in_key, 0.0))[:, None]
        key = _normalize(tl.load(keys + token * key_stride + key_features, in_key, 0.0))[:, None]
        value = tl.load(values + token * value_stride + head * VALUE_WIDTH + columns, in_value, 0.0).to(tl.float32)
        rate = tl.load(beta + token * HEADS + head).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + token * HEADS + head).to(tl.float32))
        state += key * (rate * (value - tl.sum(key * state, 0)))[None, :]
        result = tl.sum(query * state, 0) * KEY_WIDTH**-0.5
        tl.store(results + (token * HEADS + head) * VALUE_WIDTH + columns, result, in_value)
    tl.store(state_at, state, in_state)


@triton.jit(do_not_specialize=["log_decay", "beta", "query_starts", "num_chunks"])
def _prepare_tiles(
    queries: tl.tensor, keys: tl.tensor, log_decay: tl.tensor, beta: tl.tensor,
    unit_queries: tl.tensor, unit_keys: tl.tensor, mixing: tl.tensor, scores: tl.tensor, summed_decay: tl.tensor,
    query_starts: tl.tensor, num_chunks: tl.tensor, query_stride: tl.tensor, key_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """For one tile and head, writes a row for each token i, in which j is a token of the same tile:

    unit_queries, unit_keys: normalized.
    summed_decay: the sum of log_decay from the start of the tile up to i.
    scores[i, j]: how much of the update of j is in the result of i.
    mixing[i, j]: how much of the error of j is in the update of i. A token's error is its value, less what the state
        from before the tile predicts for its key.
    """
    chunk, offset = locate_tile(query_starts, num_chunks, tl.program_id(0), TILE)
    start, stop = tl.load(query_starts + chunk), tl.load(query_starts + chunk + 1)
    if (stop - start == 1) | (start + offset >= stop):
        return
    head, rows, features = tl.program_id(1), tl.arange(0, TILE), tl.arange(0, KEY_BLOCK)[None, :]
    tokens = (start + offset + rows).to(tl.int64)
    present = tokens < stop
    in_key = present[:, None] & (features < KEY_WIDTH)
    key_features = head // (HEADS // KEY_HEADS) * KEY_WIDTH + features
    unit_at = tokens[:, None] * (KEY_HEADS * KEY_WIDTH) + key_features
    writes_units = in_key & (head % (HEADS // KEY_HEADS) == 0)  # one of the heads that share these keys
    dtype = unit_keys.dtype.element_ty
    key = _normalize(tl.load(keys + tokens[:, None] * key_stride + key_features, in_key, 0.0)).to(dtype)
    tl.store(unit_keys + unit_at, key, writes_units)
    query = _normalize(tl.load(queries + tokens[:, None] * query_stride + key_features, in_key, 0.0)).to(dtype)
    tl.store(unit_queries + unit_at, query, writes_units)

    token_heads = tokens * HEADS + head
    summed = tl.cumsum(tl.load(log_decay + token_heads, present, 0.0).to(tl.float32), 0)
    tl.store(summed_decay + token_heads, summed, present)
    decay = tl.exp(tl.where(rows[:, None] >= rows[None, :], summed[:, None] - summed[None, :], -float("inf")))
    square_at = token_heads[:, None] * TILE + rows[None, :]
    tl.store(scores + square_at, _dot(query, tl.trans(key)) * decay, present[:, None])

    # Each update also corrects for the earlier updates of the tile: (I + overlap) @ updates = beta * errors.
    rates = tl.load(beta + token_heads, present, 0.0).to(tl.float32)
    overlap = _dot(key, tl.trans(key)) * decay * rates[:, None]
    if dtype != tl.float32:
        overlap = overlap.to(tl.float16)  # all entries are within [-1, 1], where it is more precise than bfloat16
    tl.store(mixing + square_at, _invert_unit_lower(overlap, TILE) * rates[None, :], present[:, None])


@triton.jit
def _invert_unit_lower(matrix: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what lies below the diagonal of `matrix`.

    Each round doubles the diagonal blocks that are inverted: [[A, 0], [C, B]] has the inverse
    [[A', 0], [-B' @ C @ A', B']], where A' and B' are the inverses of A and B. Summing powers of the matrix would
    take as many products, but they overflow when the keys of a tile are alike.
    """
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    # An entry below the diagonal is part of C in the round where size <= level < 2 * size.
    level = tl.where(rows > columns, rows ^ columns, 0)
    inverse = tl.where(rows == columns, 1.0, tl.where(level == 1, -matrix.to(tl.float32), 0.0))
    size = 2
    while size < SIZE:
        corners = tl.where((level >= size) & (level < 2 * size), matrix, 0.0).to(matrix.dtype)
        rounded = inverse.to(matrix.dtype)
        inverse -= _dot(_dot(rounded, corners).to(matrix.dtype), rounded)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["query_starts", "slots"])
def _scan_tiles(
    values: tl.tensor,
    unit_queries: tl.tensor, unit_keys: tl.tensor, mixing: tl.tensor, scores: tl.tensor, summed_decay: tl.tensor,
    states: tl.tensor, results: tl.tensor, query_starts: tl.tensor, slots: tl.tensor, value_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, VALUE_BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the chunks of several tokens from what `_prepare_tiles` wrote, and leaves the others alone."""
    chunk, head, block = _locate_block(VALUE_WIDTH, VALUE_BLOCK)
    start, stop = tl.load(query_starts + chunk), tl.load(query_starts + chunk + 1)
    if stop - start <= 1:
        return
    rows, features = tl.arange(0, TILE), tl.arange(0, KEY_BLOCK)
    columns = block * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    key_features = head // (HEADS // KEY_HEADS) * KEY_WIDTH + features[None, :]
    head_state = states + (tl.load(slots + chunk).to(tl.int64) * HEADS + head) * (KEY_WIDTH * VALUE_WIDTH)
    state_at = head_state + (features[:, None] * VALUE_WIDTH + columns)
    in_state = (features[:, None] < KEY_WIDTH) & (columns < VALUE_WIDTH)
    state = tl.load(state_at, in_state, 0.0)

    for first in range(start, stop, TILE):
        tokens = (first + rows).to(tl.int64)[:, None]
        present = tokens < stop
        in_key, in_value = present & (features[None, :] < KEY_WIDTH), present & (columns < VALUE_WIDTH)
        unit_at, token_heads = tokens * (KEY_HEADS * KEY_WIDTH) + key_features, tokens * HEADS + head
        square_at = token_heads * TILE + rows[None, :]
        summed = tl.load(summed_decay + token_heads, present, 0.0)
        total = tl.load(summed_decay + (tl.minimum(first + TILE, stop) - 1).to(tl.int64) * HEADS + head)
        key = tl.load(unit_keys + unit_at, in_key, 0.0)
        value = tl.load(values + tokens * value_stride + head * VALUE_WIDTH + columns, in_value, 0.0)

        errors = value.to(tl.float32) - tl.exp(summed) * _dot(key, state)
        updates = _dot(tl.load(mixing + square_at, present, 0.0), errors)
        result = tl.exp(summed) * _dot(tl.load(unit_queries + unit_at, in_key, 0.0), state)
        result += _dot(tl.load(scores + square_at, present, 0.0), updates)
        tl.store(results + token_heads * VALUE_WIDTH + columns, result * KEY_WIDTH**-0.5, in_value)
        state = state * tl.exp(total) + _dot(tl.trans(key), updates * tl.exp(total - summed))
    tl.store(state_at, state, in_state)
