"""What callers of other servers send is honoured, or ignored if it cannot change the reply."""

import re
from dataclasses import replace

import pytest

from deployments.protocol import Chat, Grammar, MediaSource
from deployments.protocol.errors import ContextTooLong, GenerationFailed, InvalidRequest
from tests.api.scripted import USER, connect, events, word

CHAT = "/v1/chat/completions"
BODIES = {CHAT: {"messages": USER}, "/v1/completions": {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}}
SCHEMA = {"type": "integer"}
PNG = "data:image/png;base64,AAAA"
IMAGE = {"type": "image"}


def text(value):
    return {"type": "text", "text": value}


@pytest.fixture
def send(client, backend):
    async def send(body, route=CHAT):
        reply = await client.post(route, json=BODIES.get(route, {}) | body)
        assert reply.status_code == 200, reply.text
        return replace(backend.request, id="")

    return send


@pytest.mark.parametrize("route", BODIES)
async def test_what_cannot_change_the_reply_is_ignored(send, route):
    extras = {"priority": 3, "max_retries": 2, "timeout": 60, "extra_body": {}, "request_id": "r", "cache_salt": "s"}
    extras |= {"client_metadata": {"a": "b"}, "use_beam_search": False, "guided_decoding_backend": "outlines"}
    assert await send(extras, route) == await send({}, route)


@pytest.mark.parametrize("route", BODIES)
async def test_the_sampling_options_of_vllm(send, route):
    body = {"top_k": -1, "skip_special_tokens": False, "stop_token_ids": [7], "truncate_prompt_tokens": 5}
    request = await send(body, route)
    assert (request.parameters.top_k, request.skip_special_tokens) == (0, False)
    assert (request.stop_token_ids, request.truncate, request.truncation_side) == ((7,), 5, "left")


async def test_special_tokens_can_be_kept_on_hugging_face_routes(send):
    assert not (await send({"inputs": "Hi"}, "/generate?skip_special_tokens=false")).skip_special_tokens


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"continue_final_message": True, "add_generation_prompt": False}, None),
        ({"verbosity": "low", "documents": [{"text": "a"}]}, None),
        ({"enable_thinking": False}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        ({"reasoning": {"effort": "none"}}, {"enable_thinking": False, "reasoning_effort": "none"}),
    ],
)
async def test_options_that_are_template_variables(send, body, expected):
    assert (await send(body)).prompt.template_arguments == (expected or body)


@pytest.mark.parametrize(
    ("body", "expected", "param"),
    [
        ({"guided_json": '{"type": "integer"}'}, Grammar("json", SCHEMA), "guided_json"),
        ({"guided_regex": "a+"}, Grammar("regex", "a+"), "guided_regex"),
        ({"guided_choice": ["a", "b"], "response_format": {"type": "text"}}, Grammar("regex", "a|b"), "guided_choice"),
        ({"structured_outputs": {"json": SCHEMA}}, Grammar("json", SCHEMA), "structured_outputs.json"),
        ({"structured_outputs": {"regex": "a+"}}, Grammar("regex", "a+"), "structured_outputs.regex"),
        ({"structured_outputs": {"choice": ["a"]}}, Grammar("regex", "a"), "structured_outputs.choice"),
    ],
)
async def test_the_grammars_of_vllm(send, body, expected, param):
    request = await send(body)
    assert (request.grammar, request.conventions.grammar_param) == (expected, param)


async def test_a_choice_is_matched_literally(send):
    choices = ["C++", "a|b", "1.5 (or so)", "[x]{2}", "^\\d*?$"]
    pattern = (await send({"guided_choice": choices})).grammar.value
    assert [each for each in [*choices, "CC", "a", "1x5 or so", "xx"] if re.fullmatch(pattern, each)] == choices


@pytest.mark.parametrize("include", [False, True])
async def test_the_stop_string_can_be_kept(client, backend, include):
    backend.reason, backend.stop = "stop_sequence", "!"
    body, expected = {"include_stop_str_in_output": include}, "Hello 世界" + "!" * include
    chat = await client.post(CHAT, json=BODIES[CHAT] | body)
    assert chat.json()["choices"][0]["message"]["content"] == expected
    *chunks, _ = events(await client.post("/v1/completions", json={"prompt": "Hi", "stream": True} | body))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


async def test_thinking_can_be_left_out(client, backend):
    backend.script = [word("hm", text="", reasoning="hm"), word("Yes")]
    reply = await client.post(CHAT, json={"messages": USER, "include_reasoning": False})
    assert reply.json()["choices"][0]["message"] == {"role": "assistant", "content": "Yes"}


@pytest.mark.parametrize(
    "past",
    [
        {"reasoning": "hm"},
        {"reasoning": "hm", "reasoning_content": ""},
        {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
        {"reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}, {"summary": "hm"}]},
        {"thinking": "hm"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "hm", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": [text("hm")]}, text("Yes")]},
        {"content": [{"type": "reasoning", "text": "hm"}, text("Yes")]},
    ],
)
async def test_past_thinking_under_any_key(send, past):
    request = await send({"messages": [{"role": "assistant", "content": [text("Yes")]} | past, *USER]})
    assert request.prompt.messages[0] == {"role": "assistant", "reasoning_content": "hm", "content": [text("Yes")]}


async def test_encrypted_thinking_adds_no_empty_turn(send):
    item = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    assert (await send({"input": [item, *USER]}, "/v1/responses")).prompt.messages == USER


@pytest.mark.parametrize("route", [CHAT, "/v1/completions"])
async def test_replies_have_a_system_fingerprint(client, route):
    *chunks, _ = events(await client.post(route, json=BODIES[route] | {"stream": True}))
    for reply in ((await client.post(route, json=BODIES[route])).json(), *chunks):
        assert reply["system_fingerprint"].startswith("modelyard-")


@pytest.mark.parametrize("item", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
async def test_a_reference_to_a_stored_item_names_the_way_out(client, item):
    reply = await client.post("/v1/responses", json={"input": [*USER, item]})
    assert reply.status_code == 400
    assert "`input.1`" in reply.text and "`store: false`" in reply.text


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "root ::= a"}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "structured_outputs.grammar"),
        ({"stop_token_ids": [1], "ignore_eos": True}, "stop_token_ids"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"extra_body": {"top_k": 1}}, "extra_body"),
    ],
)
async def test_what_would_change_the_reply_and_is_not_honoured_is_refused(client, body, param):
    reply = await client.post(CHAT, json={"messages": USER} | body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(("route", "templated"), [("", True), ("/generate", False), ("/v1/completions", False)])
async def test_markdown_images_are_seen(send, backend, route, templated):
    prompt = f"![]({PNG})or![](https://example.com/a.png)![A cat]({PNG})?"
    request = await send({"prompt": prompt}, f"/models/eyes{route}")
    parts = [IMAGE, text("or"), IMAGE, IMAGE, text("A cat"), text("?")]
    assert request.prompt == Chat([{"role": "user", "content": parts}], structured=False, templated=templated)
    assert backend.media == [MediaSource("image", url) for url in (PNG, "https://example.com/a.png", PNG)]


@pytest.mark.parametrize(
    ("model", "prompt"), [("chat", f"![]({PNG})"), ("eyes", "![](a.png) ![Badge](https://example.com/b.svg) ![](data:")]
)
async def test_other_markdown_stays_text(send, backend, model, prompt):
    assert ((await send({"inputs": prompt}, f"/models/{model}/generate")).prompt, backend.media) == (prompt, [])


async def test_each_row_has_its_own_images_and_all_count_towards_the_limit(backend):
    client = connect(backend, limits={"images": 2})
    one = f"![]({PNG})"
    assert (await client.post("/models/eyes", json={"inputs": [one, "a", one]})).status_code == 200
    assert [len(media) for _, _, media in backend.calls] == [1, 0, 1]
    for inputs, words in (([one] * 3, "limits.images"), (["a", one * 3], "`inputs.1`")):
        reply = await client.post("/models/eyes", json={"inputs": inputs})
        assert reply.status_code == 422 and words in reply.text


@pytest.mark.parametrize(("route", "param"), [("/", "inputs"), ("/v1/completions", "prompt")])
@pytest.mark.parametrize("error", [ContextTooLong("long"), InvalidRequest("empty", "prompt"), GenerationFailed("bad")])
async def test_the_row_that_a_model_refuses_is_named(client, backend, route, param, error):
    backend.fail_on = "b", error
    reply = await client.post(route, json={param: ["a"] * 137 + ["b", "a"]})
    assert f"`{param}.137`: {error}" in reply.text
    assert route == "/" or reply.json()["error"]["param"] == "prompt.137"


@pytest.mark.parametrize(
    ("route", "param", "row"), [("/", "inputs", ""), ("/", "inputs", 5), ("/v1/completions", "prompt", [])]
)
async def test_a_malformed_row_is_named(client, route, param, row):
    reply = await client.post(route, json={param: ["a"] * 137 + [row, "a"]})
    assert reply.status_code in (400, 422) and f"`{param}.137`" in reply.text
