"""TGI's way to send an image: `![](URL)` inside the text of a prompt."""

import re
from itertools import islice

from deployments.api.call import Call
from deployments.api.messages import ChatMessage, ChatOptions, Part
from deployments.protocol import Chat, MediaSource
from deployments.protocol.errors import InvalidRequest

# A web address with a caption is left as text, since documents are full of those. Base64 is of no use as text.
IMAGE = re.compile(r"!\[\]\((https?://[^()]*)\)|!\[([^\[\]]*)\]\((data:(?:image|video)/[^()]*)\)")


def split_images(call: Call, text: str, param: str) -> str | list[Part]:
    """The text as parts, or as it is if it holds no image. To a model that reads no images, it is all text."""
    if not call.settings.models[call.model].traits.reads_media:
        return text
    limits = call.settings.limits
    found = list(islice(IMAGE.finditer(text), limits.images + 1))
    if not found:
        return text
    if len(found) > limits.images:
        raise InvalidRequest(f"`{param}` has more than {limits.images} images and videos (limits.images).", param)
    parts: list[str | dict[str, str]] = []
    start = 0
    for match in found:
        address, caption, data = match.groups("")
        kind = "video" if data.startswith("data:video/") else "image"
        parts += [text[start : match.start()], {"type": kind, "url": address or data}, caption]
        start = match.end()
    return [Part.model_validate(part) for part in (*parts, text[start:]) if part]


def raw_prompt(content: str | list[Part]) -> tuple[str | Chat, list[MediaSource]]:
    """A prompt that goes to the model without its chat template."""
    if isinstance(content, str):
        return content, []
    chat, media = ChatOptions.model_validate({}).to_chat([ChatMessage(role="user", content=content)])
    return Chat(chat.messages, structured=False, templated=False), media
