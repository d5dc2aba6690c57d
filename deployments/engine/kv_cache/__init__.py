"""The paged key/value cache: its tensors, its size, who holds which page, and the prefixes that it remembers."""
