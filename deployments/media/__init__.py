"""Turns a request's images and videos (URLs, data URIs or bytes) into the tensors that a vision model reads."""
