"""The HTTP dialects. Each translates to `Request` and from `Event`; none imports Ray or torch."""

from deployments.api.app import create_app

__all__ = ["create_app"]
