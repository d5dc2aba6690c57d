"""One replica without Ray: inputs, then the engine, then outputs; and the runner of a handler.py."""
