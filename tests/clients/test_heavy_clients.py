"""text_generation, LangChain and DSPy against the real `serve run`. They are imported late, from their own extra."""

import openai
import pytest
from huggingface_hub.errors import ValidationError

from tests.clients.common import ASK_WEATHER, AUTHORIZATION, COUNTING, FORECAST, KEY, QUESTION, TOOLS, Capital

pytestmark = pytest.mark.slow


def test_text_generation(ray_url):
    import text_generation

    client = text_generation.Client(f"{ray_url}/models/chat", headers=AUTHORIZATION, timeout=300)
    reply = client.generate(COUNTING, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
    assert (reply.generated_text, reply.details.finish_reason) == (" four, five", "length")
    assert [len(tokens) for tokens in reply.details.top_tokens] == [2, 2, 2]
    events = list(client.generate_stream(COUNTING, max_new_tokens=9, stop_sequences=[", five"]))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == " four"
    assert events[-1].details.finish_reason == "stop_sequence"
    best = client.generate(COUNTING, max_new_tokens=3, do_sample=True, best_of=2)
    assert len(best.details.best_of_sequences) == 1
    with pytest.raises(text_generation.errors.ValidationError, match="8192"):
        client.generate(COUNTING, max_new_tokens=9000)
    asked = [text_generation.types.Message(role="user", content=QUESTION)]
    assert "Paris" in client.chat(asked, max_tokens=10, temperature=0).choices[0].message.content


def assert_tool_loop(chat):
    bound = chat.bind_tools(TOOLS)
    asked = bound.invoke(ASK_WEATHER)
    [call] = asked.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Boston"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": FORECAST}
    assert "23" in "".join(chunk.text for chunk in bound.stream([*ASK_WEATHER, asked, result]))


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_openai(ray_url, responses):
    from langchain_openai import ChatOpenAI

    options = {"temperature": 0, "max_tokens": 60, "max_retries": 0, "use_responses_api": responses}
    chat = ChatOpenAI(base_url=f"{ray_url}/v1", api_key=KEY, model="granite", **options)
    assert_tool_loop(chat)
    assert chat.with_structured_output(Capital).invoke(QUESTION).city == "Paris"
    with pytest.raises(openai.BadRequestError, match="top_p"):
        chat.invoke(QUESTION, top_p=2)


def test_langchain_huggingface(ray_url):
    from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint

    def endpoint(model, **options):
        # For a server that is not Hugging Face's own, LangChain drops the token, so the key goes in a header.
        options |= {"server_kwargs": {"headers": AUTHORIZATION}, "seed": 1, "temperature": 0.01}
        return HuggingFaceEndpoint(endpoint_url=f"{ray_url}/models/{model}", **options)

    llm = endpoint("chat", max_new_tokens=3)
    assert llm.invoke(COUNTING) == "".join(llm.stream(COUNTING)) == " four, five"
    with pytest.raises(ValidationError, match="top_p"):
        llm.invoke(COUNTING, top_p=2)
    chat = ChatHuggingFace(llm=endpoint("granite", max_new_tokens=60))
    assert_tool_loop(chat)
    assert chat.with_structured_output(Capital, method="json_schema").invoke(QUESTION)["city"] == "Paris"


@pytest.mark.parametrize(("model_type", "adapter"), [("auto", "ChatAdapter"), ("chat", "JSONAdapter")])
def test_dspy(ray_url, model_type, adapter):
    """`auto` calls /v1/responses."""
    import dspy

    options = {"api_base": f"{ray_url}/v1", "api_key": KEY, "cache": False, "num_retries": 0}
    lm = dspy.LM("openai/granite", model_type=model_type, temperature=0, max_tokens=60, **options)
    with dspy.context(lm=lm, adapter=getattr(dspy, adapter)()):
        assert "Paris" in dspy.Predict("question -> answer")(question=QUESTION).answer
    assert lm("Repeat this: alpha beta gamma", stop=["beta"])[0]
    with pytest.raises(dspy.ContextWindowExceededError):
        lm(" word" * 40_000)
    with pytest.raises(dspy.LMInvalidRequestError, match="new_tokens"):
        lm(QUESTION, max_tokens=10**6)
