"""`modelyard batch`: sends each row of a file to a running server, and writes a result for each."""

from deployments.cli.batch.command import run

__all__ = ["run"]
