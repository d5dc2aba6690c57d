"""Runs modelyard and its peers in turns, and writes the tables of docs/performance.md."""

import argparse
import time

from benchmarks import adapters, comparisons, embeddings, extras, quantized, ranks, speculation, wake

USUAL = {
    "causal": comparisons.causal,
    "speculation": speculation.speculation,
    "wake": wake.wake,
    "photos": comparisons.photos,
    "seq2seq": comparisons.seq2seq,
}
ON_REQUEST = {
    "midsize": comparisons.midsize,
    "vision": comparisons.vision,
    "adapters": adapters.adapters,
    "embeddings": embeddings.embeddings,
    "start": extras.start,
    "long": extras.long_prompts,
    "large": extras.large_model,
    "draft": speculation.draft_model,
    "ranks": ranks.tensor_parallel,
    "int8": extras.int8,
    "four_bit": quantized.four_bit,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(USUAL | ON_REQUEST)}; by default {', '.join(USUAL)}")
parts = parser.parse_args().parts or list(USUAL)
if unknown := set(parts) - set(USUAL | ON_REQUEST):
    parser.error(f"there is no part called {', '.join(sorted(unknown))}")
for part in parts:
    started = time.monotonic()
    (USUAL | ON_REQUEST)[part]()
    print(f"{part} took {(time.monotonic() - started) / 60:.1f} minutes.", flush=True)
