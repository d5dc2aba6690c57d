"""What a person does on the page."""

from tests.media.samples import as_base64

KEY = "right-key"
PHONE = {"width": 390, "height": 700}

_HAND_OVER = """([how, name, type, content]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name, { type }));
    const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
    document.activeElement.dispatchEvent(new (how === "drop" ? DragEvent : ClipboardEvent)(how, options));
}"""


def pick(page, model):
    page.locator(f"input[name=model][value={model}]").check()


def send(page, text):
    """Returns the reply, which may have yet to begin."""
    earlier = page.locator(".reply").count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").nth(earlier)


def finished(reply):
    reply.and_(reply.page.locator("[aria-busy=false]")).wait_for(timeout=120_000)
    return reply


def hand_over(page, how, name, content_type, content):
    """`how` is "drop" or "paste"."""
    page.evaluate(_HAND_OVER, [how, name, content_type, as_base64(content)])


def attach(page, name, content):
    page.locator("#files").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})
    page.get_by_label(f"Remove {name}").wait_for()


def poll(page):
    """Makes the page read the models' states now, as it does when its tab is shown again."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
