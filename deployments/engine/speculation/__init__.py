"""Speculative decoding: a step also computes guesses of the next tokens, and keeps those that the sampler chooses."""
