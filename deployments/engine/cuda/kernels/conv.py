"""A depthwise causal convolution over packed chunks, which continues from each slot's state and advances it."""

import torch
import triton
import triton.language as tl

from deployments.engine.cuda.kernels import card
from deployments.engine.cuda.kernels.chunk_tiles import count_rows, count_tiles, locate_tile

# The most inputs that a state may hold. No tile is shorter, so only the first tile of a chunk needs the state.
MAX_HISTORY = 8


def causal_conv(
    inputs: torch.Tensor, weight: torch.Tensor, states: torch.Tensor, query_starts: torch.Tensor, slots: torch.Tensor
) -> torch.Tensor:
    """One launch.

    inputs and result: [tokens, channels]. weight: [channels, 1, kernel size]. states: [slots, kernel size - 1,
    channels], contiguous. Every chunk has at least one token.
    """
    (num_tokens, channels), num_chunks = inputs.shape, len(slots)
    if inputs.stride(1) != 1:
        inputs = inputs.contiguous()
    results = inputs.new_empty(num_tokens, channels)
    decoding = num_tokens == num_chunks
    tile, block = (1, 512) if decoding else (MAX_HISTORY, 256)
    card.launch(
        _causal_conv,
        (num_chunks if decoding else count_tiles(num_tokens, num_chunks, tile), triton.cdiv(channels, block)),
        inputs, weight.contiguous(), states, results, query_starts, slots, num_chunks, inputs.stride(0),
        CHANNELS=channels, HISTORY=states.shape[1], TAP_BLOCK=triton.next_power_of_2(weight.shape[2]),
        TILE=tile, BLOCK=block, num_warps=2 if decoding else 8,
    )  # fmt: skip
    return results


@triton.jit(do_not_specialize=["query_starts", "slots", "num_chunks"])
def _causal_conv(
    inputs: tl.tensor, weight: tl.tensor, states: tl.tensor, results: tl.tensor,
    query_starts: tl.tensor, slots: tl.tensor, num_chunks: tl.tensor, input_stride: tl.tensor,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr, TAP_BLOCK: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one tile of tokens and one block of channels.

    TILE is 1 only if every chunk is one token. A program then takes all the rows of one sequence in turn.
    """
    if TILE == 1:
        chunk, offset = tl.program_id(0), 0
        length = count_rows(slots, num_chunks, chunk)
        end = length
    else:
        chunk, offset = locate_tile(query_starts, num_chunks, tl.program_id(0), TILE)
        length = tl.load(query_starts + chunk + 1) - tl.load(query_starts + chunk)
        end = offset + TILE
    start = tl.load(query_starts + chunk)
    if offset >= length:
        return
    channels, taps = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TAP_BLOCK)[:, None]
    inside = channels < CHANNELS
    # A channel's taps lie together, so one load of all the taps is contiguous, where a load for each would not be.
    weights = tl.load(weight + channels * (HISTORY + 1) + taps, inside & (taps < HISTORY + 1), 0.0).to(tl.float32)
    chunk_inputs = inputs + start.to(tl.int64) * input_stride + channels
    state = states + tl.load(slots + chunk).to(tl.int64) * (HISTORY * CHANNELS) + channels

    for first in range(offset, end, TILE):
        positions = first + tl.arange(0, TILE)[:, None]
        wanted = inside & (positions < length)
        total = tl.zeros([TILE, BLOCK], tl.float32)
        for tap in tl.static_range(HISTORY + 1):
            taken = _read(chunk_inputs, input_stride, state, positions + (tap - HISTORY), wanted, CHANNELS, HISTORY)
            total += taken.to(tl.float32) * tl.sum(tl.where(taps == tap, weights, 0.0), 0, keep_dims=True)
        tl.store(results + (start + positions).to(tl.int64) * CHANNELS + channels, total, wanted)

    # The program that read the state is also the one that replaces it, so that no other can see it half written.
    if offset == 0:
        kept = inside & (taps < HISTORY)
        latest = _read(chunk_inputs, input_stride, state, length - HISTORY + taps, kept, CHANNELS, HISTORY)
        tl.debug_barrier()  # a thread overwrites rows that other threads read
        tl.store(state + taps * CHANNELS, latest, kept)


@triton.jit
def _read(
    chunk_inputs: tl.tensor, input_stride: tl.tensor, state: tl.tensor, positions: tl.tensor, mask: tl.tensor,
    CHANNELS: tl.constexpr, HISTORY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs at these positions of a chunk. Negative positions come before the chunk, and are in the state."""
    new = tl.load(chunk_inputs + positions.to(tl.int64) * input_stride, mask & (positions >= 0), 0.0)
    old = tl.load(state + (positions + HISTORY) * CHANNELS, mask & (positions < 0), 0.0)
    return tl.where(positions < 0, old, new)
