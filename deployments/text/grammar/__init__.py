"""Constrained decoding: from a JSON schema or a pattern to the tokens that may come next."""
