"""Measurements of the server beside its peers. docs/performance.md has the figures and the method."""
