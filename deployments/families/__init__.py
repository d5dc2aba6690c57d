"""The kinds of model that a config can name."""
