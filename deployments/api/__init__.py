"""The HTTP dialects. Each translates to `Request` and from `Event`; none imports Ray or torch."""

from deployments.api.app import configure, create_app, drain

__all__ = ["configure", "create_app", "drain"]
