"""What the tab keeps across a reload."""

import re

import pytest

from deployments.protocol import ToolCall
from tests.api.scripted import word
from tests.media.samples import encode, quarters
from tests.playground.actions import attach, finished, pick, send

pytestmark = pytest.mark.slow


def test_conversations_and_settings_survive_a_reload_and_a_visit_to_the_docs(page, server, backend, expect):
    pick(page, "custom")
    finished(send(page, "A cat"))
    pick(page, "chat")
    page.get_by_label("Max tokens").fill("33")
    page.get_by_role("button", name="with a tool").click()
    backend.script = [word("a", text="", reasoning="Look."), word("b", text="", calls=(ToolCall("get_weather", "{}"),))]
    finished(send(page, "Weather?"))
    page.get_by_label("Message").fill("A draft")
    transcript = page.locator("#transcript").text_content()

    page.get_by_role("link", name="API docs").click()
    page.wait_for_url("**/docs", wait_until="commit")
    page.goto(f"{server}/ui")
    expect(page.locator("#transcript")).to_have_text(transcript)
    expect(page.get_by_label("Message")).to_have_value("A draft")
    backend.script = [word("Sunny.")]
    page.get_by_label("Result of get_weather").fill("sun")
    page.keyboard.press("Enter")
    finished(page.locator(".reply").nth(1))
    assert [role for role, _ in backend.history] == ["user", "assistant", "tool"]
    assert backend.request.prompt.tools and backend.request.parameters.max_new_tokens == 33

    pick(page, "custom")
    page.reload()
    expect(page.locator(".reply pre")).to_have_text('{ "label": "cat" }')
    page.get_by_role("button", name="Clear").click()
    page.reload()
    expect(page.locator("#welcome")).to_contain_text("Call the handler")
    pick(page, "chat")
    expect(page.get_by_label("Result of get_weather")).to_have_value("sun")
    expect(page.get_by_label("Result of get_weather")).to_be_disabled()


def test_a_reload_during_a_reply_keeps_what_had_come(page, backend, expect):
    backend.allowed = 1
    expect(send(page, "Hi").locator(".answer")).to_have_text("Hello 世")
    page.reload()
    expect(page.locator(".reply footer")).to_have_text(re.compile(r"first token in [\d.]+ m?sstopped"))
    backend.allowed = None
    finished(send(page, "Go on"))
    assert backend.history == [("user", "Hi"), ("assistant", "Hello 世"), ("user", "Go on")]


def test_an_image_too_large_for_the_storage_is_all_that_is_lost(page, backend, expect):
    pick(page, "eyes")
    attach(page, "large.png", encode(quarters()) + bytes(4_200_000))
    attach(page, "small.png", encode(quarters()))
    finished(send(page, "Compare them"))
    assert len(backend.media) == 2
    page.reload()
    expect(page.locator(".question")).to_contain_text("large.png was too large to keep")
    expect(page.get_by_alt_text("small.png")).to_be_visible()
    finished(send(page, "And now?"))
    assert (len(backend.history), len(backend.media)) == (3, 1)
