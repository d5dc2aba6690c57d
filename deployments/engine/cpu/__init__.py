"""The tuned CPU path: native kernels, and a compiled step that calls them."""
