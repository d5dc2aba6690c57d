"""The `chat_template` setting: a template in place of the checkpoint's."""

from pathlib import Path

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.config import is_template
from deployments.protocol.errors import LoadFailed


def read_chat_template(setting: str) -> str:
    template = setting
    if not is_template(setting):
        file = Path(setting)
        try:
            template = file.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise LoadFailed(f"the chat template '{file.name}' cannot be read: {error.strerror}") from error
        except UnicodeError as error:
            raise LoadFailed(f"the chat template '{file.name}' is not UTF-8") from error
        if file.suffix == ".json" or not is_template(template):
            raise LoadFailed(f"'{file.name}' is not a chat template; the file must hold Jinja and nothing else")
    try:
        render_jinja_template([], chat_template=template)  # compiles it
    except TemplateSyntaxError as error:
        raise LoadFailed(f"the chat template has an error in line {error.lineno}: {error.message}") from error
    return template
