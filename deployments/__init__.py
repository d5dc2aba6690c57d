"""modelyard. These modules are internal: docs/api.md says what is public."""
