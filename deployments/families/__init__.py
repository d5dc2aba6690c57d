"""Loading, and what each architecture adds to the engine."""
