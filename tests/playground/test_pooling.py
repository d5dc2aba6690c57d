"""Embedding models and classifiers, with real weights."""

import json
import math
import subprocess
from pathlib import Path

import httpx
import pytest
from huggingface_hub import hf_hub_download

from deployments.protocol import ModelStatus
from tests.playground.actions import PHONE, finished, pick, poll, send
from tests.support.local import LocalBackend, serve_locally
from tests.support.pooling import MINILM, NLI, RERANKER, SENTENCE, SST2

pytestmark = pytest.mark.slow


def with_prompts(folder):
    """MiniLM, as a checkpoint that has prompts."""
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "modules.json"):
        (folder / name).symlink_to(hf_hub_download(MINILM, name))
    (folder / "1_Pooling").symlink_to(Path(hf_hub_download(MINILM, "1_Pooling/config.json")).parent)
    prompts = {"query": "query: ", "document": "passage: "}
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    return str(folder)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    models = {
        "minilm": {"family": "embedding", "source": with_prompts(tmp_path_factory.mktemp("minilm"))},
        "sst2": {"family": "classifier", "source": SST2},
        "reranker": {"family": "classifier", "source": RERANKER},
        "nli": {"family": "classifier", "source": NLI},
    }
    with serve_locally({"models": models}) as url:
        yield url


@pytest.fixture
def page(open_page, url):
    return open_page(url)


@pytest.fixture
def asleep(monkeypatch):
    """The names of the models whose cards say that they sleep. They answer all the same."""
    names, status = set(), LocalBackend.status

    async def sleepy_status(self, model):
        return ModelStatus("asleep") if model in names else await status(self, model)

    monkeypatch.setattr(LocalBackend, "status", sleepy_status)
    return names


def ask(url, path, **body):
    return httpx.post(f"{url}/{path}", json=body, timeout=60).raise_for_status().json()


def scores(reply):
    """The rows of a result, in their order on the page."""
    rows = finished(reply).locator("tbody tr").all()
    return {row.locator("th").inner_text().strip(): float(row.locator("td").inner_text()) for row in rows}


def send_example(page):
    page.locator("#suggestions button").first.click()
    page.keyboard.press("Enter")
    return finished(page.locator(".reply"))


def offered_modes(page):
    return page.locator("#modes label:visible").all_inner_texts()


def test_each_model_opens_in_its_mode_with_only_its_settings(page, expect):
    for model, mode, modes, settings in (
        ("nli", "zero_shot", ["Classify", "Zero-shot"], ["truncate", "multi_label", "hypothesis_template"]),
        ("reranker", "rerank", ["Classify", "Rerank"], ["truncate"]),
        ("sst2", "classify", [], ["truncate"]),
        ("minilm", "embed", ["Embed", "Compare"], ["truncate", "prompt_name"]),
    ):
        pick(page, model)
        expect(page.locator("[name=mode]:checked")).to_have_value(mode)
        assert offered_modes(page) == modes
        assert [field.get_attribute("name") for field in page.locator("#settings [name]:visible").all()] == settings
        assert page.locator("#candidates").is_visible() == (mode in ("zero_shot", "rerank"))


def test_a_vector_is_shown_and_copied_whole_with_the_chosen_prompt(page, url, expect):
    page.get_by_label("Checkpoint's prompt").select_option("query")
    reply = finished(send(page, "Bees"))
    vector = ask(url, "models/minilm", inputs="query: Bees")
    expect(reply.locator("h4")).to_have_text(f"384 dimensions · length (L2 norm) {math.hypot(*vector):.4f}")
    expect(reply.locator(".first")).to_contain_text(f"[{vector[0]:.4f}, {vector[1]:.4f},")
    expect(reply.locator("footer")).to_contain_text("prompt: query")
    reply.get_by_text("Show all 384 numbers").click()
    assert json.loads(reply.get_by_label("The whole vector").inner_text()) == pytest.approx(vector, abs=1e-6)
    reply.get_by_role("button", name="Copy all").click()
    page.get_by_label("Message").press("Control+V")
    assert json.loads(page.get_by_label("Message").input_value()) == pytest.approx(vector, abs=1e-6)


def test_a_comparison_is_typed_by_keyboard_sorted_and_kept_across_a_reload(page, url, expect):
    source, far, near = "A man plays the guitar.", "Stocks fell, <b>again</b>.", "Someone strums an instrument."
    page.get_by_label("Compare").check()
    send(page, source)
    expect(page.locator("#problem")).to_have_text("Add a text to compare it with.")
    page.keyboard.type(f"{far}\n\n{near}\n")
    page.keyboard.press("Control+Enter")
    cosines = ask(url, "models/minilm", inputs={"source_sentence": source, "sentences": [near, far]})
    shown = scores(page.locator(".reply"))
    assert list(shown) == [near, far] and list(shown.values()) == pytest.approx(cosines, abs=1e-4)
    expect(page.locator("#announcer")).to_contain_text(f"Best of 2: {near}")
    page.reload()
    assert scores(page.locator(".reply")) == shown
    expect(page.get_by_label("Other texts")).to_have_value(f"{far}\n\n{near}\n")


def test_a_long_text_is_refused_until_truncation_is_on(page, expect):
    pick(page, "sst2")
    assert list(scores(send_example(page))) == ["POSITIVE", "NEGATIVE"]
    expect(send(page, SENTENCE * 40).get_by_role("alert")).to_contain_text("truncate")
    expect(page.get_by_label("Message")).to_have_value(SENTENCE * 40)
    page.get_by_label("Truncate long texts").select_option("On")
    reply = send(page, SENTENCE * 40)
    assert sum(scores(reply).values()) == pytest.approx(1, abs=1e-3)
    expect(reply.locator("footer")).to_contain_text("truncation on")


def test_reranking_draws_negative_logits_left_of_zero_and_curl_gives_the_same(page):
    pick(page, "reranker")
    page.set_viewport_size(PHONE)
    reply = send_example(page)
    shown = scores(reply)
    best, *_, worst = shown
    assert best.startswith("Bees navigate") and shown[best] > 0 > shown[worst]
    right, *_, left = (bar.bounding_box() for bar in reply.locator(".bar").all())
    assert left["x"] + left["width"] == pytest.approx(right["x"], abs=1)
    assert right["width"] / left["width"] == pytest.approx(-shown[best] / shown[worst], rel=0.02)
    assert page.evaluate("scroller.scrollWidth <= scroller.clientWidth")

    page.get_by_role("button", name="curl").click()
    command = page.locator("#curl-command").text_content()
    results = json.loads(subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout)["results"]
    assert {each["document"]["text"]: each["relevance_score"] for each in results} == pytest.approx(shown, abs=1e-4)


def test_zero_shot_sends_its_labels_and_settings(page, url, expect):
    pick(page, "nli")
    page.get_by_role("button", name="curl").click()
    expect(page.locator("#curl-command")).to_contain_text('"candidate_labels": [ "politics", "sports", "cooking" ]')
    page.keyboard.press("Escape")
    shown = scores(send_example(page))
    assert next(iter(shown)) == "sports" and sum(shown.values()) == pytest.approx(1, abs=1e-3)

    page.get_by_label("Labels, separated").fill("football, sports\nthe weather,")
    page.get_by_label("Labels that can be true").select_option("true")
    page.get_by_label("Hypothesis template").fill("It is about {}.")
    labels = ["football", "sports", "the weather"]
    parameters = {"candidate_labels": labels, "multi_label": True, "hypothesis_template": "It is about {}."}
    expected = ask(url, "models/nli", inputs="What a goal!", parameters=parameters)
    shown = scores(send(page, "What a goal!"))
    assert shown == pytest.approx({each["label"]: each["score"] for each in expected}, abs=1e-4)


def test_a_sleeping_classifier_is_offered_every_mode_until_its_labels_are_known(asleep, open_page, url, expect):
    asleep.add("sst2")
    page = open_page(url)
    pick(page, "sst2")
    state, unknown = page.locator(".model:has(:checked) .state"), page.locator("#not-loaded")
    expect(unknown).to_be_visible()
    assert offered_modes(page) == ["Classify", "Rerank", "Zero-shot"]
    page.get_by_label("Rerank", exact=True).check()
    refusal = send_example(page).get_by_role("alert")
    asleep.clear()
    poll(page)
    expect(state).to_have_text("ready")
    expect(refusal).to_contain_text("Reranking needs a model with one score")
    assert offered_modes(page) == ["Classify", "Rerank"]

    page.get_by_label("Classify", exact=True).click()
    asleep.add("sst2")
    poll(page)
    expect(state).to_have_text("asleep")
    expect(unknown).to_be_hidden()
    assert offered_modes(page) == []


def test_a_chosen_prompt_stays_in_view_while_the_model_sleeps(page, asleep, expect):
    prompt = page.get_by_label("Checkpoint's prompt")
    prompt.select_option("document")
    asleep.add("minilm")
    page.reload()
    expect(page.locator("#not-loaded")).to_be_visible()
    expect(prompt).to_be_visible()
    expect(prompt).to_have_value("document")
    page.get_by_role("button", name="curl").click()
    expect(page.locator("#curl-command")).to_contain_text('"prompt_name": "document"')
