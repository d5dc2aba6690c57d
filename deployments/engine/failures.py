"""How the engine fails: for a whole model at start-up, and for one request."""

import logging

from deployments.protocol.errors import GenerationFailed, ModelyardError, Overloaded

logger = logging.getLogger(__name__)

NO_TOKEN = "no token can be chosen: the logits are not finite, or the settings ban every token"


class Unbatchable(Exception):
    """The model cannot run on packed steps, for the reason given."""


def public_error(error: Exception) -> ModelyardError:
    """The result has no traceback, which would keep the failed step's tensors and pixels alive."""
    if isinstance(error, ModelyardError):
        return type(error)(error.message, error.param)
    if _is_out_of_memory(error):
        return Overloaded("the model ran out of memory on this request; send less, or try again")
    logger.error("A request failed", exc_info=error)
    return GenerationFailed(f"the model failed on this request ({type(error).__name__}); the log has more")


def _is_out_of_memory(error: Exception) -> bool:
    """torch raises a plain RuntimeError on a CPU. Its class for a GPU goes by name, as the scheduler has no torch."""
    named = type(error).__name__ == "OutOfMemoryError"
    return named or isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in str(error)
