"""CORS for the origins of the current settings, which a release may change."""

from starlette.datastructures import State
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send


class Cors:
    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app = app
        self._state = state
        self._origins: tuple[str, ...] = ()
        self._wrapped = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (origins := self._state.settings.ingress.cors_origins) != self._origins:
            self._origins = origins
            self._wrapped = CORSMiddleware(
                self._app,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["X-Request-ID", "Retry-After", "Server-Timing"],
            )
        await (self._wrapped if origins else self._app)(scope, receive, send)
