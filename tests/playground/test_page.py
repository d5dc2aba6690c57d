import os
import subprocess

import pytest

from deployments.protocol import ModelStatus, ToolCall
from deployments.protocol.errors import GenerationFailed
from tests.api.scripted import word
from tests.media.samples import encode, quarters
from tests.playground.actions import finished, hand_over, pick, send

pytestmark = pytest.mark.slow

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)><b>&amp;</b>"


def test_markup_stays_text_wherever_it_comes_from(page, backend, expect):
    backend.statuses["llama"] = ModelStatus("failed", reason=MARKUP)
    call = ToolCall(MARKUP, f'{{"a": "{MARKUP}"}}')
    backend.script = [word("a", text="", reasoning=MARKUP), word(MARKUP), word("b", text="", calls=(call,))]
    finished(send(page, MARKUP))
    backend.fail_after = (0, GenerationFailed(MARKUP))
    finished(send(page, "Again"))
    for place in (".question", ".answer", ".thinking", ".call h4", ".call pre", ".reply .problem", ".model .reason"):
        expect(page.locator(place).filter(has_text=MARKUP)).to_have_count(1)
    assert page.locator("body :is(script, b, img[onerror])").count() == 0


def test_the_models_show_their_family_state_and_replicas_as_they_change(page, backend, expect):
    backend.statuses = {
        "chat": ModelStatus("ready", 3),
        "eyes": ModelStatus("loading"),
        "dsp": ModelStatus("asleep"),
        "llama": ModelStatus("failed", reason="a shard is missing"),
    }
    for name, texts in {
        "chat": ["ready", "causal · 3 replicas", ""],
        "eyes": ["loading", "vision · 0 replicas", ""],
        "dsp": ["asleep", "seq2seq · 0 replicas", ""],
        "llama": ["failed", "causal · 0 replicas", "a shard is missing"],
    }.items():
        expect(page.locator(f".model:has([value={name}]) span")).to_have_text([name, *texts])
    assert backend.calls == []


def test_the_key(locked_page, expect):
    problem = locked_page.locator("#server-problem")
    expect(problem).to_have_text("This server needs an API key.")
    locked_page.get_by_label("API key").fill("wrong")
    expect(problem).to_have_text("The server does not accept this API key.")
    locked_page.get_by_label("API key").fill("“right-key”")
    expect(problem).to_contain_text("An API key holds only")
    locked_page.get_by_label("API key").fill("right-key")
    expect(problem).to_be_hidden()


def test_thinking_a_tool_call_and_its_result(page, backend, expect):
    call = ToolCall("get_weather", '{"city": "Lisbon"}')
    backend.script = [word("a", text="", reasoning="I should look."), word("b", text="", calls=(call,))]
    page.get_by_role("button", name="with a tool").click()
    page.keyboard.press("Enter")
    reply = finished(page.locator(".reply"))
    expect(reply.locator(".thinking")).to_have_text("ThinkingI should look.")
    expect(reply.locator(".call")).to_have_text('Tool callget_weather{ "city": "Lisbon" }')
    backend.script = [word("Sunny.")]
    page.get_by_label("Result of get_weather").fill("sun")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").last).to_have_text("Sunny.")
    chat = backend.request.prompt
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool"]
    assert (chat.messages[-1]["content"], chat.tools[0]["function"]["name"]) == ("sun", "get_weather")


def test_the_settings_are_sent_and_the_copied_command_sends_the_same(page, backend, expect):
    settings = {
        "Max tokens": "9",
        "Seed": "7",
        "Top p": "0.5",
        "Top k": "3",
        "Stop strings": "END",
        "System": "Be 'it'",
    }
    for label, value in settings.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("slider").fill("0.8")
    pick(page, "eyes")
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": encode(quarters())})
    expect(page.get_by_label("Remove a.png")).to_be_visible()
    finished(send(page, "It's $HOME `id`\nJSON\n世"))
    sent, media = backend.request, backend.media
    expected = {"max_new_tokens": 9, "seed": 7, "top_p": 0.5, "top_k": 3, "stop": ("END",), "temperature": 0.8}
    assert sent.parameters.model_dump(include=set(expected)) == expected
    assert (sent.prompt.messages[0]["content"], len(media)) == ("Be 'it'", 1)

    page.context.grant_permissions(["clipboard-read"])
    page.get_by_role("button", name="curl").click()
    page.get_by_role("button", name="Copy").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert "right-key" not in command
    environment = os.environ | {"MODELYARD_API_KEY": "right-key"}
    assert b"[DONE]" in subprocess.run(["sh", "-c", command], env=environment, capture_output=True).stdout
    assert len(backend.calls) == 2
    assert (backend.request.prompt, backend.request.parameters, backend.media) == (sent.prompt, sent.parameters, media)


def test_the_keyboard_alone_picks_sends_and_stops(page, backend, expect):
    def tab_to(selector, key):
        for _ in range(30):
            if page.locator(f"{selector}:focus").count():
                return
            page.keyboard.press(key)
        pytest.fail(f"{key} never reaches {selector}")

    backend.hang_after = 1
    tab_to("[name=model]", "Shift+Tab")
    page.keyboard.press("ArrowDown")
    tab_to("#message", "Tab")
    page.keyboard.type("Hi\n")
    expect(page.locator(".answer")).to_have_text("Hello 世")
    page.keyboard.press("Escape")
    expect(page.locator(".reply footer")).to_contain_text("stopped")
    assert backend.calls[0][0] == "eyes"


def test_a_failed_turn_gives_the_draft_back_and_leaves_no_history(page, backend, expect):
    backend.fail_after = (1, GenerationFailed("out of memory"))
    expect(send(page, "First").get_by_role("alert")).to_have_text("out of memory")
    expect(page.get_by_label("Message")).to_have_value("First")
    backend.fail_after = None
    finished(send(page, "Second"))
    assert [message["content"] for message in backend.request.prompt.messages] == ["Second"]


def test_an_image_for_a_text_model_is_refused_and_a_handler_shows_its_json(page, expect):
    hand_over(page, "drop", "a.png", "image/png", encode(quarters()))
    expect(page.locator("#problem")).to_contain_text("only to a vision model")
    pick(page, "custom")
    expect(send(page, "A cat").locator("pre")).to_have_text('{ "label": "cat" }')


def test_a_narrow_screen_in_light_and_dark(page, backend, expect):
    page.set_viewport_size({"width": 360, "height": 640})
    backend.script = [word("long" * 100)]
    finished(send(page, "wide" * 100))
    for control in ("#send", "#show-curl", "#show-settings", "#key", ".answer"):
        box = page.locator(control).bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 360
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Max tokens")).to_be_in_viewport()
    for scheme, is_dark in (("light", False), ("dark", True)):
        page.emulate_media(color_scheme=scheme)
        red = page.evaluate(r"Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)[0])")
        assert (red < 128) == is_dark
