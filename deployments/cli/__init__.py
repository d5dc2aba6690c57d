"""The `modelyard` command. A command imports Ray or torch only if it needs them."""
