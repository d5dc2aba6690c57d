"""Token ids in, token ids out: the scheduler, the runner and the sampler. No text, no Ray, no FastAPI."""
