"""A package, so that its servers end with it."""
