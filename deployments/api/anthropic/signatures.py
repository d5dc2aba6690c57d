"""The `signature` of a thinking block. Clients require one, and send it back unread. Here it proves nothing.

When the caller asks for the thinking to be omitted from the reply, the signature carries it, so that the model still
has it in the next turn.
"""

import base64

PREFIX = "modelyard:"


def sign(omitted_thinking: str) -> str:
    return PREFIX + base64.b64encode(omitted_thinking.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Empty for a signature from another server."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
