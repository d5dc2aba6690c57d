"""Sending when something is in the way: a slip of the hand, a missing key, a server that goes away."""

import pytest

from tests.api.scripted import word
from tests.playground.actions import KEY, finished, send
from tests.playground.relay import Relay

pytestmark = pytest.mark.slow


def test_a_double_click_sends_once_or_stops_once(page, backend, expect):
    backend.allowed = 0
    page.get_by_label("Message").fill("One")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    backend.allowed = None
    expect(finished(page.locator(".reply")).locator(".answer")).to_have_text("Hello 世界")
    assert len(backend.calls) == 1

    backend.allowed = 0
    reply = send(page, "Two")
    page.get_by_role("button", name="Stop").dblclick()
    expect(finished(reply).locator("footer")).to_have_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("Two")
    expect(page.locator(".reply")).to_have_count(2)


def test_a_turn_without_an_answer_stays_out_of_the_history(page, backend, expect):
    backend.allowed = 0
    reply = send(page, "Stopped at once")
    page.keyboard.press("Escape")
    finished(reply)
    backend.allowed, backend.script = None, [word("a", text="", reasoning="Hmm.")]
    expect(finished(send(page, "Only thought about")).locator("footer")).to_contain_text("the answer was empty")
    finished(send(page, "Last"))
    assert backend.history == [("user", "Last")]


def test_sending_without_the_key_asks_for_it_at_its_field(locked_page, backend, expect):
    page, key = locked_page, locked_page.get_by_label("API key")
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(key).to_be_focused()
    expect(key).to_have_accessible_description("This server needs an API key.")
    expect(key).to_have_attribute("aria-invalid", "true")
    page.keyboard.insert_text(KEY)
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    finished(page.locator(".reply"))
    assert backend.history == [("user", "Hi")]

    key.fill("outdated")
    send(page, "Again")
    expect(key).to_be_focused()
    expect(key).to_have_accessible_description("The server does not accept this API key.")
    expect(page.get_by_label("Message")).to_have_value("Again")


def test_a_server_that_stops_mid_reply_is_explained(server, open_page, backend, expect):
    relay = Relay(server)
    page = open_page(relay.url)
    page.get_by_label("API key").fill(KEY)
    backend.allowed = 1
    reply = send(page, "Hi")
    expect(reply.locator(".answer")).to_have_text("Hello 世")
    relay.cut()
    lost = "The connection to the server was lost before the reply was complete."
    expect(reply.get_by_role("alert")).to_have_text(lost)
    expect(reply.locator(".answer")).to_have_text("Hello 世")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    expect(send(page, "Hi").get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_a_proxys_replies_are_explained(page, expect):
    for status, body, reason in (
        (502, "<h1>Bad Gateway</h1>", "failed with status 502"),
        (200, "data: <html>\n\n", "sent something that is not JSON"),
        (200, "", "lost before the reply was complete"),
    ):
        page.route("**/chat/completions", lambda route, _, s=status, b=body: route.fulfill(status=s, body=b))
        expect(send(page, "Hi").get_by_role("alert")).to_contain_text(reason)


def test_curl_has_the_values_on_screen_and_says_what_it_sends(page, expect):
    dialog = page.get_by_role("dialog")
    finished(send(page, "First"))
    page.get_by_label("Max tokens").fill("77")
    page.get_by_label("System").fill("Be brief")
    page.get_by_role("button", name="curl").click()
    for text in ("Sends the last message again", "Set MODELYARD_API_KEY", '"max_tokens": 77', "Be brief", "First"):
        expect(dialog).to_contain_text(text)
    expect(dialog).not_to_contain_text("assistant")
    assert KEY not in dialog.text_content()
    page.keyboard.press("Escape")
    page.get_by_label("Message").fill("Second")
    page.get_by_role("button", name="curl").click()
    for text in ("Sends the message that you are writing", "First", "Hello 世界", "Second"):
        expect(dialog).to_contain_text(text)
