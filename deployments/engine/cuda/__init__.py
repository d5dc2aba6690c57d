"""The tuned GPU path: paged variable-length attention, and CUDA graphs for decoding."""
