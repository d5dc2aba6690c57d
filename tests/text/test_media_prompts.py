"""Prompts with images, and the `chat_template` setting, on a small Qwen3.5."""

import pytest
from transformers import AutoProcessor

from deployments.protocol import Chat, Media, Request
from tests.support.oracle import working
from tests.text.models import USER, build, chat, tool
from tests.text.templates import TEMPLATES

IMAGE = Media("image", b"", "<|image_pad|>" * 2, {})
WRAPPED = f"<|vision_start|>{IMAGE.replacement}<|vision_end|>"


@pytest.fixture
def processor(standins):
    return AutoProcessor.from_pretrained(standins / "qwen3_5")


def prompt_of(processor, request):
    return processor.tokenizer.decode(build(processor.tokenizer, processor).encode(request, [IMAGE]).token_ids)


def test_an_image_in_a_raw_prompt_is_framed_as_the_template_frames_it(processor):
    parts = [{"type": "text", "text": "Look: "}, {"type": "image"}, {"type": "text", "text": " It is"}]
    request = Request(Chat([USER | {"content": parts}], templated=False))
    assert prompt_of(processor, request) == f"Look: {WRAPPED} It is"


def test_an_image_in_a_result_keeps_its_frame_where_the_template_would_drop_it(processor):
    processor.chat_template = processor.chat_template.replace(
        'if "image" in part or "image_url" in part or part.type == "image"',
        'if part.type == "image" and turn.role == "user"',
    )
    call = {"id": "1", "function": {"name": "photo", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "image"}]}
    prompt = prompt_of(processor, chat(USER, {"role": "assistant", "tool_calls": [call]}, result))
    assert "<function=photo>" in prompt
    assert f"<tool_response>\n{WRAPPED}\n</tool_response>" in prompt


@pytest.mark.parametrize("family", ["vision", "causal"])
def test_the_setting_replaces_the_template_even_as_windows_saves_it(standins, tmp_path, family):
    (file := tmp_path / "chat.jinja").write_text(TEMPLATES["glm"] + "\n", encoding="utf-8-sig", newline="\r\n")
    source = standins / ("qwen3_5" if family == "vision" else "deepseek")
    with working(family, source, chat_template=str(file)) as worker:
        loaded = worker.loaded
    assert loaded.codec.form.name == "glm"
    prompt = loaded.tokenizer.decode(loaded.codec.encode(chat(tools=[tool("f", {})], thinking=True)).token_ids)
    assert prompt.endswith("user: Hello<|im_end|><|im_start|>assistant: <think>\n")
    assert "\ufeff" not in prompt
