"""Tool calls. Each format in which models write them has one module, with its parser and its grammar."""

from deployments.config import ToolFormat
from deployments.text.calls.base import CallFormat
from deployments.text.calls.deepseek import DeepSeekFormat
from deployments.text.calls.json_form import JsonFormat
from deployments.text.calls.llama3 import Llama3Format
from deployments.text.calls.xml_form import XmlFormat

# XML must be tried before JSON, because both use the <tool_call> tags.
FORMATS: tuple[type[CallFormat], ...] = (XmlFormat, JsonFormat, DeepSeekFormat, Llama3Format)


def choose_format(name: ToolFormat, template: str) -> CallFormat | None:
    for form in FORMATS:
        if form.name == name or (name == "auto" and form.is_in(template)):
            return form(template)
    return None
