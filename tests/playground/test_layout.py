"""Narrow screens, and scrolling."""

import pytest

from tests.api.scripted import MODELS, word
from tests.playground.actions import PHONE, finished, send

pytestmark = pytest.mark.slow

AT_END = "() => scroller.scrollTop > 0 && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"
NEXT_FRAMES = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def test_the_chosen_card_is_in_view_on_a_phone(page, expect):
    card, last = page.locator(".model:has(:checked)"), list(MODELS)[-1]
    page.set_viewport_size(PHONE)
    page.locator("[name=model]:checked").focus()
    page.keyboard.press("ArrowUp")  # from the first to the last
    expect(card.locator(".name")).to_have_text(last)
    expect(card).to_be_in_viewport(ratio=1)
    page.reload()
    expect(card.locator(".name")).to_have_text(last)
    expect(card).to_be_in_viewport(ratio=1)
    for size in ({"width": 900, "height": 400}, PHONE):
        page.set_viewport_size(size)
        expect(card).to_be_in_viewport(ratio=1)


def test_the_settings_are_a_modal_dialog_on_a_phone(page, backend, expect):
    page.set_viewport_size(PHONE)
    dialog, button = page.get_by_role("dialog", name="Settings"), page.get_by_role("button", name="Settings")
    backend.allowed = 1
    reply = send(page, "Hi")
    button.click()
    for key in ["Tab"] * 12 + ["Shift+Tab"] * 3:
        page.keyboard.press(key)
        assert dialog.locator(":focus").count() == 1
    page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    expect(button).to_be_focused()
    backend.allowed = None
    expect(finished(reply).locator(".answer")).to_have_text("Hello 世界")

    page.get_by_label("Completion").check()
    chat = page.get_by_label("Chat", exact=True).bounding_box()
    button.click()
    page.touchscreen.tap(chat["x"] + 5, chat["y"] + 5)
    expect(dialog).to_be_hidden()
    expect(page.get_by_label("Completion")).to_be_checked()

    button.click()
    page.set_viewport_size({"width": 1280, "height": 760})
    expect(dialog).to_be_hidden()
    expect(page.get_by_label("Max tokens")).to_be_in_viewport()


def test_a_fast_stream_is_followed_unless_the_reader_scrolls_up(page, backend, expect):
    backend.script = [word(f"Line {number}.\n") for number in range(3000)]
    backend.batch_size, backend.pause, backend.allowed = 10, 0.005, 10
    scroller, to_end = page.locator("#scroller"), page.get_by_role("button", name="Jump to the end")

    def stream_until(batches):
        backend.allowed = batches
        expect(reply).to_contain_text(f"Line {10 * batches - 1}.")
        page.evaluate(NEXT_FRAMES)

    reply = send(page, "Count")
    stream_until(10)
    assert page.evaluate(AT_END)

    scroller.hover()
    backend.allowed = 100
    page.mouse.wheel(0, -300)
    stream_until(100)
    expect(to_end).to_be_visible()
    place = scroller.evaluate("node => node.scrollTop")
    stream_until(130)
    assert scroller.evaluate("node => node.scrollTop") == place

    page.mouse.wheel(0, 100_000)
    expect(to_end).to_be_hidden()
    stream_until(160)
    assert page.evaluate(AT_END)

    # The reader moves by less than a line, in the same frame in which the reply grows by many.
    backend.allowed = 200
    place = reply.evaluate("""(node) => {
        node.querySelector(".answer").append("\\n".repeat(10));
        return (scroller.scrollTop -= 10);
    }""")
    stream_until(300)
    finished(reply)
    assert scroller.evaluate("node => node.scrollTop") == place
    to_end.click()
    assert page.evaluate(AT_END)
