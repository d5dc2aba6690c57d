"""The `modelyard` command. None of it imports Ray, and only `init` imports torch."""
