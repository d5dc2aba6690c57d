"""Tensor parallelism: one scheduler, and a runner with a part of the model in each of several processes."""
