"""Continuous batching: the scheduler, the pages, attention, the sampler and the loop. No Ray, no FastAPI."""
