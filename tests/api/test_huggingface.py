import io

import pytest
from PIL import Image

from deployments.protocol import Chat, Event, Grammar, HandlerCall, MediaSource
from deployments.protocol.errors import HandlerFailed
from deployments.protocol.parameters import Parameters
from tests.api.scripted import EOS, MODELS, TOOLS, USER, connect, events, word

WAVE = b"RIFF\x24\0\0\0WAVEfmt \x10\0\0\0"
MP4 = b"\0\0\0\x18ftypisom\0\0\x02\0isommp41"


def picture(kind="PNG"):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", [{"generated_text": "Hello 世界"}]),
        ("/predict", [{"generated_text": "Hello 世界"}]),
        ("/models/chat/", [{"generated_text": "Hello 世界"}]),
        ("/generate", {"generated_text": "Hello 世界"}),
        ("/models/llama", {"generated_text": "Hello 世界"}),
        ("/models/summary", [{"summary_text": "Hello 世界"}]),
        ("/models/summary/generate", {"generated_text": "Hello 世界"}),
        ("/models/dsp/generate", {"generated_text": "Hello 世界"}),
    ],
)
async def test_reply_shapes(client, backend, path, expected):
    assert (await client.post(path, json={"inputs": "Hi"})).json() == expected
    assert backend.request.parameters == Parameters()


@pytest.mark.parametrize("model", ["chat", "eyes", "dsp", "llama"])
@pytest.mark.parametrize(
    ("query", "body"),
    [
        ("", {"inputs": "Hi", "parameters": {"max_new_tokens": 7, "stop": ["x"], "seed": None, "watermark": False}}),
        ("", {"prompt": "Hi", "max_new_tokens": "7", "stop": "x", "parameters": None}),
        ("", {"prompt": "Hi", "kwargs": {"max_tokens": 7, "stop_sequences": ["x"]}}),
        ("", {"inputs": "Hi", "parameters": {"generate_parameters": {"max_new_tokens": 7, "stop": "x"}}}),
        ("?max_new_tokens=7&stop=x", {"inputs": "Hi", "options": {"wait_for_model": True}}),
        ("?max_new_tokens=1&stop=x", {"inputs": "Hi", "max_new_tokens": 2, "parameters": {"max_new_tokens": 7}}),
        ("", {"inputs": "Hi", "parameters": {"max_new_tokens": 7, "stop": [], "stop_sequences": ["x"]}}),
    ],
)
async def test_every_model_takes_every_spelling(client, backend, model, query, body):
    assert (await client.post(f"/models/{model}{query}", json=body)).status_code == 200
    assert backend.request.parameters == Parameters(max_new_tokens=7, stop=("x",))


async def test_compat_applies_to_the_bare_post_alone(client, backend):
    backend.script = [word("\n a"), word(" "), word("b \n"), Event(0, EOS)]
    assert (await client.post("/models/llama", json={"inputs": "Hi"})).json() == {"generated_text": "a b"}
    assert (backend.request.truncate, backend.request.truncation_side) == (1024, "right")
    streamed = events(await client.post("/models/llama", json={"inputs": "Hi", "stream": True}))
    assert "".join(event["token"]["text"] for event in streamed) == streamed[-1]["generated_text"] == "a b"
    reply = await client.post("/models/llama/generate", json={"inputs": "Hi"})
    assert reply.json() == {"generated_text": "\n a b \n"}
    assert backend.request.truncate is None


async def test_a_vision_model_wraps_text_and_leaves_calls_in_it(client, backend):
    await client.post("/models/eyes", json={"inputs": "Hi"})
    assert backend.request.prompt == Chat(USER, structured=False)
    await client.post("/models/chat", json={"inputs": USER, "tools": TOOLS})
    assert backend.request.prompt == Chat(USER, TOOLS, structured=False)
    await client.post("/models/eyes/generate", json={"inputs": "Hi"})
    assert backend.request.prompt == "Hi"


async def test_a_list_of_inputs_with_their_full_text(client):
    reply = await client.post("/", json={"inputs": ["a", "b"], "return_full_text": True, "num_return_sequences": 2})
    assert [output["generated_text"] for output in reply.json()] == ["aHello 世界"] * 2 + ["bHello 世界"] * 2


@pytest.mark.parametrize("nested", [True, False])
async def test_dsp_arguments(client, backend, nested):
    kwargs = {"n": 2, "max_tokens": 9, "frequency_penalty": -0.25, "presence_penalty": 0, "temperature": 0.7}
    kwargs |= {"num_beams": 3, "model": "dsp"}
    reply = (
        await client.post("/models/dsp", json={"prompt": "Hi"} | ({"kwargs": kwargs} if nested else kwargs))
    ).json()
    assert reply.pop("latency") > 0
    assert reply == {"prompt": "Hi", "choices": [{"text": "Hello 世界"}] * 2}
    assert backend.request.parameters == Parameters(
        max_new_tokens=9, repetition_penalty=1.25, temperature=0.7, do_sample=False, num_beams=3
    )


async def test_flat_options_are_not_dsp_on_other_models(client, backend):
    await client.post("/models/chat", json={"prompt": "Hi", "frequency_penalty": 0.5, "temperature": 0.7})
    assert backend.request.parameters == Parameters(frequency_penalty=0.5, temperature=0.7)


async def test_dsp_arguments_leave_sampling_to_the_defaults(backend):
    client = connect(backend, models={"m": MODELS["dsp"] | {"defaults": {"do_sample": True}}})
    await client.post("/", json={"prompt": "Hi", "kwargs": {"temperature": 0.7}})
    assert backend.request.parameters == Parameters(temperature=0.7)


@pytest.mark.parametrize(("kwargs", "runs"), [({}, 1), ({"do_sample": True}, 2), ({"do_sample": True, "seed": 1}, 1)])
async def test_only_repeatable_replies_are_cached(client, backend, kwargs, runs):
    for _ in range(2):
        reply = await client.post("/models/dsp", json={"prompt": "Hi", "kwargs": kwargs})
        assert reply.json()["choices"] == [{"text": "Hello 世界"}]
    assert len(backend.calls) == runs


async def test_the_cache_is_bounded_and_keyed_by_the_options(client, backend):
    for tokens in (1, 2, 2, 3, 1):
        await client.post("/models/dsp", json={"prompt": "Hi", "max_tokens": tokens})
    assert [request.parameters.max_new_tokens for _, request, _ in backend.calls] == [1, 2, 3, 1]


async def test_details(client):
    parameters = {"details": True, "decoder_input_details": True, "top_n_tokens": 2, "do_sample": True, "seed": 5}
    details = (await client.post("/generate", json={"inputs": "Hi", "parameters": parameters})).json()["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("eos_token", 4, 5)
    assert details["prefill"][:2] == [{"id": 1, "text": "<s>", "logprob": None}, {"id": 5, "text": "H", "logprob": -3}]
    assert details["tokens"][0] == {"id": 15, "text": "Hello", "logprob": -1, "special": False}
    assert details["tokens"][-1] == {"id": 2, "text": "", "logprob": -1, "special": True}
    assert [token["text"] for token in details["top_tokens"][0]] == ["alt0", "alt1"]


async def test_best_of_returns_the_likeliest(client):
    body = {"inputs": "Hi", "parameters": {"best_of": 3, "do_sample": True, "details": True}}
    [output] = (await client.post("/", json=body)).json()
    assert output["details"]["tokens"][0]["logprob"] == -0.5
    assert [other["tokens"][0]["logprob"] for other in output["details"]["best_of_sequences"]] == [-1, -3]


async def test_stream(client):
    reply = await client.post("/generate_stream", json={"inputs": "Hi", "parameters": {"details": True}})
    assert reply.content.isascii()
    *middle, last = events(reply)
    assert [event["token"]["text"] for event in middle] == ["Hello", " 世", "界"]
    assert all("details" not in event and event["generated_text"] is None for event in middle)
    assert (last["token"]["text"], last["token"]["special"], last["generated_text"]) == ("", True, "Hello 世界")
    assert last["details"] == {"finish_reason": "eos_token", "generated_tokens": 4, "seed": None, "input_length": 3}


async def test_text_released_by_the_end_reaches_clients_that_skip_special_tokens(client, backend):
    backend.script = [word("ABC"), word("DE", text=""), Event(0, EOS, "DE")]
    tokens = [event["token"] for event in events(await client.post("/generate_stream", json={"inputs": "Hi"}))]
    assert [token["text"] for token in tokens if not token["special"]] == ["ABC", "", "DE"]


async def test_a_stream_of_no_tokens_still_has_a_token(client, backend):
    backend.script, backend.reason = [Event(0, None)], "length"
    [event] = events(await client.post("/generate_stream", json={"inputs": "Hi", "max_new_tokens": 0}))
    assert (event["token"]["text"], event["generated_text"]) == ("", "")


@pytest.mark.parametrize(
    ("grammar", "expected"),
    [
        ({"type": "regex", "value": "a+"}, Grammar("regex", "a+")),
        ({"type": "json", "value": {"type": "integer"}}, Grammar("json", {"type": "integer"})),
        ({"type": "json", "value": '{"type": "integer"}'}, Grammar("json", {"type": "integer"})),
        ({"type": "json_schema", "value": {"name": "x", "schema": {"enum": [1]}}}, Grammar("json", {"enum": [1]})),
    ],
)
async def test_grammar(client, backend, grammar, expected):
    await client.post("/", json={"inputs": "Hi", "parameters": {"grammar": grammar}})
    assert backend.request.grammar == expected


@pytest.mark.parametrize("content_type", [None, "image/jpeg", "application/json", "application/x-www-form-urlencoded"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
async def test_raw_image(client, backend, kind, content_type):
    headers = {"content-type": content_type} if content_type else {}
    reply = await client.post("/models/eyes?prompt=What&max_new_tokens=3", content=picture(kind), headers=headers)
    assert reply.json() == [{"generated_text": "Hello 世界"}]
    assert backend.media == [MediaSource("image", picture(kind))]
    assert backend.request.prompt.messages[0]["content"] == [{"type": "image"}, {"type": "text", "text": "What"}]
    assert backend.request.parameters.max_new_tokens == 3


async def test_raw_video_and_media_that_the_model_cannot_take(client, backend):
    await client.post("/models/eyes", content=MP4)
    assert backend.media == [MediaSource("video", MP4)]
    assert "text model" in (await client.post("/models/chat", content=picture())).json()["error"]
    assert "audio" in (await client.post("/models/eyes", content=WAVE)).json()["error"]
    assert len(backend.calls) == 1


async def test_tokenize(client):
    reply = await client.post("/models/chat/tokenize", json={"inputs": "Hi", "add_special_tokens": False})
    assert reply.json() == [{"id": 7, "text": "Hi", "start": 0, "stop": 2}]


@pytest.mark.parametrize(
    ("query", "content", "expected"),
    [
        ("", b'{"anything": [1], "stream": true}', HandlerCall("json", {"anything": [1], "stream": True})),
        ("", b"[1, 2]", HandlerCall("json", [1, 2])),
        ("?k=3&on=true&s=a", b"{}", HandlerCall("json", {"parameters": {"k": 3, "on": True, "s": "a"}})),
        ("", picture(), HandlerCall("image", picture())),
        ("", WAVE, HandlerCall("audio", WAVE)),
    ],
)
async def test_a_handler_gets_the_whole_body(client, backend, query, content, expected):
    assert (await client.post(f"/models/custom{query}", content=content)).content == b'{"label": "cat"}'
    assert backend.request == expected


async def test_a_handler_that_raises_never_sets_the_hub_client_retrying(client, backend):
    backend.fail_after = 0, HandlerFailed("The following `model_kwargs` are not used by the model: ['details']")
    reply = await client.post("/models/custom", json={})
    assert reply.status_code == 400
    assert "details" in reply.json()["error"]
    assert "model_kwargs" not in reply.text


@pytest.mark.parametrize("path", ["generate", "tokenize", "v1/completions"])
async def test_a_handler_has_no_other_routes(client, path):
    reply = await client.post(f"/models/custom/{path}", json={"prompt": "Hi"})
    assert reply.status_code in (400, 422)
    assert "handler.py" in reply.text


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"inputs": None}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": [{"role": "user"}]}, "inputs.0"),
        ({"prompt": "both"}, "prompt"),
        ({"parameters": []}, "parameters"),
        ({"parameters": {"top_p": 2}}, "top_p"),
        ({"parameters": {"temperature": "NaN"}}, "temperature"),
        ({"parameters": {"max_new_tokens": -1}}, "max_new_tokens"),
        ({"parameters": {"max_new_tokens": True}}, "max_new_tokens"),
        ({"parameters": {"top_k": 10**30}}, "top_k"),
        ({"parameters": {"stop": [""]}}, "stop"),
        ({"parameters": {"watermark": True}}, "watermark"),
        ({"parameters": {"adapter_id": "other"}}, "adapter_id"),
        ({"parameters": {"custom_generate": "org/code"}}, "custom_generate"),
        ({"parameters": {"src_lang": "en"}}, "src_lang"),
        ({"parameters": {"grammar": {"type": "json", "value": "{"}}}, "grammar"),
        ({"kwargs": {"frequency_penalty": 1}}, "frequency_penalty"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"stream": True, "best_of": 2}, "best_of"),
        ({"inputs": USER, "return_full_text": True}, "return_full_text"),
    ],
)
async def test_bad_requests_name_the_field(client, backend, body, named):
    reply = await client.post("/", json={"inputs": "Hi"} | body)
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert named in reply.json()["error"]
    assert not backend.calls
