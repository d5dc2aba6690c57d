"""Tool calls. Each format in which models write them has one module, with its parser and its grammar."""

from deployments.text.calls.base import CallFormat
from deployments.text.calls.deepseek import DeepSeekFormat
from deployments.text.calls.gemma4 import Gemma4Format
from deployments.text.calls.glm import GlmFormat
from deployments.text.calls.harmony import HarmonyFormat
from deployments.text.calls.invoke import InvokeFormat
from deployments.text.calls.json_form import JsonFormat
from deployments.text.calls.kimi import KimiFormat
from deployments.text.calls.llama3 import Llama3Format
from deployments.text.calls.mistral import MistralFormat
from deployments.text.calls.xml_form import XmlFormat

FORMATS: tuple[type[CallFormat], ...] = (
    JsonFormat,
    XmlFormat,
    Llama3Format,
    DeepSeekFormat,
    InvokeFormat,
    MistralFormat,
    Gemma4Format,
    GlmFormat,
    KimiFormat,
    HarmonyFormat,
)
