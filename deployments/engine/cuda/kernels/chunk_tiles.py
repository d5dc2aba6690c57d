"""Splits the chunks of a packed row into tiles of tokens, on the device, so that the grid depends on shapes alone.

No tile spans two chunks. Chunk `c` owns the tiles from number `query_starts[c] // TILE + c` on, which are always
enough for it and at most one too many.
"""

import triton
import triton.language as tl


def count_tiles(num_tokens: int, num_chunks: int, tile: int) -> int:
    return num_tokens // tile + num_chunks


@triton.jit
def locate_tile(
    query_starts: tl.tensor, num_chunks: tl.tensor, tile: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's chunk, and the tile's offset in that chunk. A spare tile lies beyond the chunk's last token."""
    low = tile * 0
    high = low + num_chunks
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TILE + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, (tile - low - tl.load(query_starts + low) // TILE) * TILE


@triton.jit
def count_rows(slots: tl.tensor, num_chunks: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """This chunk and those after it that continue its sequence, which have a negative slot. 0 if it is one of those."""
    end = chunk + 1
    while tl.load(slots + end, end < num_chunks, 0) < 0:
        end += 1
    return tl.where(tl.load(slots + chunk) < 0, 0, end - chunk)
