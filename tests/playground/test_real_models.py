import re

import httpx
import pytest
from PIL import Image

from tests.media.samples import encode, video
from tests.playground.actions import finished, hand_over, pick, send
from tests.support.local import serve_locally

pytestmark = pytest.mark.slow

MODELS = {
    "t5": {"family": "seq2seq", "source": "google/flan-t5-small"},
    "chat": {"family": "causal", "source": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "vision": {
        "family": "vision",
        "source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "processor": {"size": {"longest_edge": 512}},
    },
}


@pytest.fixture(scope="module")
def url():
    with serve_locally({"models": MODELS}) as url:
        yield url


@pytest.fixture
def page(open_page, url):
    page = open_page(url)
    page.get_by_label("Max tokens").fill("12")
    return page


def test_a_chat_streams_the_answer_that_the_api_gives(page, url, expect):
    question = "What is the capital of France?"
    pick(page, "chat")
    reply = finished(send(page, question))
    body = {"model": "chat", "messages": [{"role": "user", "content": question}], "max_tokens": 12, "temperature": 0}
    plain = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
    assert "Paris" in reply.locator(".answer").inner_text() == plain["choices"][0]["message"]["content"]
    usage = plain["usage"]
    figures = rf"first token in [\d.]+ m?s[\d.]+ tokens/s{usage['prompt_tokens']} in.*{usage['completion_tokens']} out"
    expect(reply.locator("footer")).to_contain_text(re.compile(figures))


def test_text_shows_before_the_end_and_the_button_stops_it(page, expect):
    pick(page, "chat")
    page.get_by_label("Completion").check()
    page.get_by_label("Max tokens").fill("4000")
    reply = send(page, "1, 2, 3, 4,")
    expect(reply.locator(".answer")).to_contain_text("1, 2, 3, 4, 5, 6,")
    page.get_by_role("button", name="Stop").click()
    expect(finished(reply).locator("footer")).to_contain_text("stopped")


def test_a_model_without_a_chat_template_opens_as_completion(page, expect):
    expect(page.get_by_label("Completion")).to_be_checked()
    reply = finished(send(page, "Translate to German: The house is wonderful."))
    assert "Haus" in reply.locator(".answer").inner_text()


@pytest.mark.parametrize(("how", "kind", "colour"), [("paste", "image", "red"), ("drop", "video", "blue")])
def test_the_model_sees_what_is_pasted_or_dropped(page, expect, how, kind, colour):
    picture = Image.new("RGB", (128, 96), colour)
    file = ("a.png", "image/png", encode(picture)) if kind == "image" else ("a.mp4", "video/mp4", video([picture]))
    pick(page, "vision")
    hand_over(page, how, *file)
    expect(page.get_by_label(f"Remove {file[0]}")).to_be_visible()
    reply = finished(send(page, f"What colour is this {kind}? Answer in one word."))
    assert colour in reply.inner_text().lower()
    expect(page.locator(".question .media > *")).to_have_count(1)
