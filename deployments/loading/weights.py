"""What can be read from weight files without loading them."""

import re
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open

# The tables with a row for each token, also under the names that PEFT saves them with.
_TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|wte|shared|embed_in|word_embeddings|lm_head)(\.base_layer)?\.weight$")


def embedding_rows(shards: Iterable[Path]) -> int | None:
    """The size of the vocabulary, if the files show one and only one."""
    rows = set()
    for shard in shards:
        with safe_open(shard, "pt") as tensors:
            rows |= {tensors.get_slice(name).get_shape()[0] for name in filter(_TOKEN_TABLE.search, tensors.keys())}
    return rows.pop() if len(rows) == 1 else None


def name_some(names: Iterable[str], most: int = 8) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
