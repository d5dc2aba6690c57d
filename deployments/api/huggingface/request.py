"""Converts the request formats of the Inference API, TGI and hand-written handlers to one `Task`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.datastructures import QueryParams

from deployments.api import limits
from deployments.api.body import Binary, as_object, validate
from deployments.api.call import Call
from deployments.api.conventions import HUGGING_FACE
from deployments.api.grammars import Format
from deployments.api.markdown_images import raw_prompt, split_images
from deployments.api.messages import ChatMessage, ChatOptions, Part, check_message_count
from deployments.api.options import FIT_THE_CONTEXT, BodyModel, Options, rows
from deployments.config import Compat, Limits, ModelSettings
from deployments.protocol import Chat, MediaSource, Request
from deployments.protocol.errors import InvalidRequest
from deployments.protocol.parameters import Count, Penalty, Positive

INPUT_KEYS = ("inputs", "prompt", "messages")
SAMPLING_KEYS = ("temperature", "top_p", "top_k")


class GenerateOptions(Options, ChatOptions):
    """These options may be given in `parameters`, at the top level of the body, or in the query string."""

    ignored_keys: ClassVar = frozenset(
        {"options", "user", "use_cache", "wait_for_model", "pad_token_id", "return_dict_in_generate", "return_text"}
    )
    ignored_values: ClassVar = {
        "watermark": (False, "false"),
        "clean_up_tokenization_spaces": (False, "false"),
        "output_scores": (False,),
        "num_beam_groups": (1,),
        "diversity_penalty": (0,),
    }
    structured: ClassVar = False

    adapter_id: str | None = Field(None, description="The name of one of the model's adapters, as in the config.")
    num_return_sequences: Positive | None = Field(None, description="The same as `n`.")
    best_of: Positive = Field(1, description="Sample this many, and return the likeliest for its length.")
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Count = 0
    truncate: Positive | None = Field(None, description="Cut the prompt to this many tokens.")
    truncation: bool | Literal["do_not_truncate", "longest_first", "only_first"] = Field(
        False, description="Cut the end of a prompt that does not fit the context."
    )
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    grammar: Format | None = None

    @property
    def choices(self) -> int:
        return self.num_return_sequences or self.n

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details or self.top_n_tokens > 0


class Messages(BodyModel):
    inputs: list[ChatMessage]


class DspPenalty(BodyModel):
    frequency_penalty: Penalty


@dataclass(frozen=True)
class Task:
    name: str  # of the model or the adapter
    texts: list[str]  # each prompt as it was sent; empty for messages
    requests: list[Request]
    media: list[list[MediaSource]]  # for each prompt
    options: GenerateOptions
    compat: Compat

    def prefix(self, prompt: int) -> str:
        return self.texts[prompt] if self.options.return_full_text else ""


def read_task(call: Call, compat: Compat, stream: bool | None = None) -> Task:
    """`stream`, if given, overrides the body's option. It is for routes that always stream."""
    call.require("generate")
    model = call.settings.models[call.model]
    body = {} if isinstance(call.body, Binary) else as_object(call.body)
    fields = _flatten(body, call.http.query_params, model, compat)
    given = [fields.pop(key) for key in INPUT_KEYS if key in fields]
    if len(given) > 1:
        raise InvalidRequest("Send only one of `inputs`, `prompt` and `messages`.", "inputs")
    inputs = given[0] if given else None
    options = validate(GenerateOptions, fields if stream is None else fields | {"stream": stream})
    if options.adapter_id is not None:
        call.choose_adapter(options.adapter_id)

    texts: list[str] = []
    prompts: list[tuple[str | Chat, list[MediaSource]]]
    if isinstance(call.body, Binary):
        prompts = [_about_binary(call.body, inputs, options)]
    elif isinstance(inputs, list) and inputs and isinstance(inputs[0], dict):
        check_message_count(inputs, "inputs", call.settings.limits)
        prompts = [options.to_chat(validate(Messages, {"inputs": inputs}).inputs)]
    else:
        texts = _texts(inputs, call.settings.limits)
        # Tools and template variables work only through the chat template, so they turn a text into a chat.
        wrap = compat.wrap_in_chat or options.tools or options.template_arguments() or options.tool_choice != "auto"
        contents = (split_images(call, text, param) for param, text in rows(texts, "inputs"))
        prompts = [
            options.to_chat([ChatMessage(role="user", content=content)]) if wrap else raw_prompt(content)
            for content in contents
        ]

    _check_combinations(options, len(prompts), bool(texts))
    requests = _requests([prompt for prompt, _ in prompts], options, compat)
    return Task(call.name, texts, requests, [media for _, media in prompts], options, compat)


def _flatten(body: dict[str, Any], query: QueryParams, model: ModelSettings, compat: Compat) -> dict[str, Any]:
    """Merges the options from all places where they may be given. The more deeply nested one wins."""
    top = {key: query.getlist(key) if key in ("stop", "stop_sequences") else query[key] for key in query}
    top |= _without_nulls(body)
    kwargs = _take(top, "kwargs")
    parameters = _take(top, "parameters")
    nested = _take(top, "generate_parameters") | _take(parameters, "generate_parameters")
    nested |= _take(parameters, "generate_kwargs")
    if compat.reply == "choices":
        return _from_dsp(top | kwargs, model) | parameters | nested
    return top | _from_dsp(kwargs, model, sampling=top.get("do_sample")) | parameters | nested


def _take(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return _without_nulls(as_object(fields.pop(key, {}), key))


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _from_dsp(kwargs: dict[str, Any], model: ModelSettings, sampling: Any = None) -> dict[str, Any]:
    fields = dict(kwargs)
    if "frequency_penalty" in fields:
        penalty = validate(DspPenalty, {"frequency_penalty": fields.pop("frequency_penalty")}).frequency_penalty
        if penalty >= 1:
            message = "`frequency_penalty` must be below 1 here, where it means a `repetition_penalty` of 1 minus it."
            raise InvalidRequest(message, "frequency_penalty")
        fields.setdefault("repetition_penalty", 1 - penalty)
    if fields.get("presence_penalty") == 0:
        del fields["presence_penalty"]
    if sampling is None and model.defaults.do_sample is None and any(key in fields for key in SAMPLING_KEYS):
        # As in transformers' `generate`, a temperature alone does not turn sampling on.
        fields.setdefault("do_sample", False)
    return fields


def _texts(inputs: Any, settings: Limits) -> list[str]:
    if inputs is None:
        raise InvalidRequest("`inputs` (or `prompt`) is missing.", "inputs")
    texts = inputs if isinstance(inputs, list) and inputs else [inputs]
    limits.check(settings, "prompts", len(texts), "prompts", "inputs")
    for param, text in rows(texts, "inputs"):
        if text in ("", []):
            raise InvalidRequest(f"`{param}` is empty.", param)
        if not isinstance(text, str):
            others = "" if len(texts) > 1 else ", a list of strings or a list of messages"
            raise InvalidRequest(f"`{param}` must be a string{others}.", param)
    return texts


def _about_binary(binary: Binary, question: str | None, options: GenerateOptions) -> tuple[Chat, list[MediaSource]]:
    if binary.kind == "audio":
        raise InvalidRequest("The body is audio, which only a model of the `handler` family can take.")
    parts = [{"type": binary.kind, "url": "the body"}, question or f"Describe this {binary.kind}."]
    chat, _ = options.to_chat([ChatMessage(role="user", content=[Part.model_validate(part) for part in parts])])
    return chat, [MediaSource(binary.kind, binary.data)]


def _check_combinations(options: GenerateOptions, prompts: int, has_text: bool) -> None:
    if options.stream and prompts * options.choices * options.best_of > 1:
        raise InvalidRequest("A stream here holds one reply: no list of `inputs`, `n` or `best_of`.", "stream")
    if options.stream and options.decoder_input_details:
        raise InvalidRequest("`decoder_input_details` is not supported in a stream.", "decoder_input_details")
    if options.best_of > 1 and options.choices > 1:
        raise InvalidRequest("`best_of` returns one reply, so it cannot go with `n`.", "best_of")
    if options.return_full_text and not has_text:
        raise InvalidRequest("`return_full_text` needs `inputs` to be text.", "return_full_text")


def _requests(prompts: list[str | Chat], options: GenerateOptions, compat: Compat) -> list[Request]:
    truncate, side = options.truncate or compat.truncate, compat.truncation_side
    if truncate is None and options.truncation not in (False, "do_not_truncate"):
        truncate, side = FIT_THE_CONTEXT, "right"
    parameters = options.to_parameters()
    grammar = options.grammar.to_grammar("grammar") if options.grammar else None
    return [
        Request(
            prompt,
            parameters,
            HUGGING_FACE,
            n=options.choices * options.best_of,
            stream=options.stream,
            grammar=grammar,
            logprobs=options.top_n_tokens if options.detailed or options.best_of > 1 else None,
            echo=options.decoder_input_details,
            truncate=truncate,
            truncation_side=side,
            add_special_tokens=options.add_special_tokens,
            skip_special_tokens=options.skip_special_tokens,
            reports_seed=options.detailed,
        )
        for prompt in prompts
    ]
