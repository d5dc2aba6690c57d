import shutil

import pytest

from tests.api.scripted import MODELS
from tests.playground.actions import KEY
from tests.playground.backend import PacedBackend
from tests.support import local


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"none of {names} is on PATH"
    expect.set_options(timeout=30_000)
    # For one module only: while Playwright lives, it owns this thread's event loop.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-smooth-scrolling"])


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def open_page(browser):
    """Opens a server's playground. The test fails if a script raises, or if the page asks for anything elsewhere."""
    context = browser.new_context(viewport={"width": 1280, "height": 760}, has_touch=True)
    problems = []

    def open_page(url):
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(f"{url}/ui")
        return page

    yield open_page
    context.close()
    assert problems == []


@pytest.fixture
def backend():
    return PacedBackend()


@pytest.fixture
def server(backend, monkeypatch):
    """The URL of the real API, which wants a key, over a backend that says what small models cannot be made to say."""
    monkeypatch.setattr(local, "LocalBackend", lambda settings: backend)
    with local.serve_locally({"models": MODELS}, KEY) as url:
        yield url


@pytest.fixture
def locked_page(server, open_page):
    return open_page(server)


@pytest.fixture
def page(locked_page, expect):
    locked_page.get_by_label("API key").fill(KEY)
    expect(locked_page.locator("#model-name")).to_have_text("chat")
    return locked_page
