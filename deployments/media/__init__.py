"""From a reference in a request to the tensors that a vision model reads."""
