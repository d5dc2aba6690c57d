"""Failures that a caller is told about. The API maps them to HTTP in one place.

A message is shown to the caller as it is, so it names the cause and holds no traceback and no local path.
"""


class ModelyardError(Exception):
    """`param` names the request field that caused the error, if there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)  # both in `args`, so that both survive pickling
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class InvalidRequest(ModelyardError):
    """The caller must change the request."""


class ContextTooLong(InvalidRequest):
    """The prompt and the tokens asked for do not fit in the model's context."""


class TooLarge(ModelyardError):
    """The body is over its limit."""


class Unauthorized(ModelyardError):
    """The bearer key is missing or wrong."""


class ModelNotFound(ModelyardError):
    """No model has that name or Hub id."""


class Overloaded(ModelyardError):
    """A queue is full; the same request may succeed later."""


class Unavailable(ModelyardError):
    """The model failed to load, did not come up in time, or its replica was lost."""


class ReplicaLost(Unavailable):
    """A stream's replica was lost, and no other can continue the reply."""

    @classmethod
    def of(cls, model: str) -> "ReplicaLost":
        return cls(f"a replica of model '{model}' was lost during the reply")


class OutOfAttempts(Unavailable):
    """Every attempt at a request lost its replica."""

    @classmethod
    def of(cls, model: str, attempts: int) -> "OutOfAttempts":
        return cls(
            f"a replica of model '{model}' was lost in each of {attempts} attempts at this request, "
            "which may be what ends its process"
        )


class OtherVersion(Unavailable):
    """A request's media were prepared for another version of the model. The ingress prepares them again."""


class TimedOut(ModelyardError):
    """The request ran past `limits.request_seconds`."""


class GenerationFailed(ModelyardError):
    """The model failed on this request."""


class CallInterrupted(ModelyardError):
    """A handler's call had begun when its process ended. Its reply has a status that clients do not retry."""

    @classmethod
    def of(cls, model: str) -> "CallInterrupted":
        return cls(
            f"the process of handler '{model}' ended during this call, which may have had its effect; "
            "it was not run again (at_most_once)"
        )


class HandlerFailed(ModelyardError):
    """A repository's handler.py raised."""


class LoadFailed(ModelyardError):
    """A model cannot start. The message says what its owner must change."""
