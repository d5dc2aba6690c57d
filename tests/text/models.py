"""Tokenizers and templates of every kind that the text code must serve, and ways to read a reply through them."""

import json
import random
import re
import string
from functools import cache

import numpy as np
import transformers
from tokenizers import Tokenizer

from deployments.protocol import Chat, Request
from deployments.text.codec import TextCodec
from deployments.text.reader import Piece
from tests.text.templates import TEMPLATES

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
T5 = "google/flan-t5-small"
USER = {"role": "user", "content": "Hello"}

TURNS = """{{ tools | tojson if tools }}
{%- for turn in messages %}<|im_start|>{{ turn.role + ': ' + turn.content }}{% endfor %}<|im_start|>assistant: """
# What real tokenizers have as single tokens.
MARKERS = re.compile(
    r"<\|[a-z_\"]+\|?>|<[a-z_]+\|>|<｜tool.*?｜>|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_\w+)>"
)


def sentencepiece():
    """Like Llama 2's: a space before the first word, a BOS token, and bytes for whatever else."""
    merges = [("▁", "▁"), ("▁▁", "▁▁"), ("▁", "a"), ("▁", "r"), ("▁r", "e")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    names += map("".join, merges)
    vocab = {name: index for index, name in enumerate(names)}
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


@cache
def _first_merges(count):
    backend = json.loads(tokenizer_of(SMOL).backend_tokenizer.to_str())
    model = backend["model"]
    model["merges"] = model["merges"][:count]
    kept = {"".join(pair) for pair in model["merges"]} | {token["content"] for token in backend["added_tokens"]}
    names = sorted((name for name in model["vocab"] if len(name) == 1 or name in kept), key=model["vocab"].get)
    model["vocab"] = {name: index for index, name in enumerate(names)}
    return json.dumps(backend)


def small_bpe():
    """SmolLM2's tokenizer with only its commonest tokens, which makes a codec ten times quicker to build."""
    return transformers.TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(_first_merges(3000)), eos_token="<|im_end|>"
    )


@cache
def tokenizer_of(name):
    """A repository's tokenizer, one of the three below, or one with a name from TEMPLATES ("xml", "xml special")."""
    if name == "sentencepiece":
        return sentencepiece()
    if name == "bytes":
        return transformers.ByT5Tokenizer()
    if name == "tidy":
        return transformers.AutoTokenizer.from_pretrained(T5, clean_up_tokenization_spaces=True)
    if "/" in name:
        return transformers.AutoTokenizer.from_pretrained(name)
    form, _, special = name.partition(" ")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL) if form in ("json", "xml") else small_bpe()
    tokenizer.chat_template = TEMPLATES[form]
    if special:
        tokenizer.add_tokens([*sorted(set(MARKERS.findall(TEMPLATES[form]))), "<|python_tag|>", "<|constrain|>"], True)
    return tokenizer


def build(tokenizer, processor=None, tool_format="auto"):
    encoder_decoder = "T5" in type(tokenizer).__name__
    eos_ids = frozenset({tokenizer.eos_token_id})
    return TextCodec(tokenizer, processor, eos_ids=eos_ids, encoder_decoder=encoder_decoder, tool_format=tool_format)


@cache
def codec_of(name):
    return build(tokenizer_of(name))


def tool(name, properties, required=(), **schema):
    parameters = {"type": "object", "properties": properties, "required": list(required), **schema}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def chat(*messages, grammar=None, thinking=None, **options):
    arguments = {} if thinking is None else {"template_arguments": {"enable_thinking": thinking}}
    return Request(Chat(list(messages or [USER]), **arguments, **options), grammar=grammar)


def ids_of(name, *texts):
    """Each text is tokenized alone, so the tokens break wherever the texts do."""
    return [token_id for text in texts for token_id in tokenizer_of(name).encode(text, add_special_tokens=False)]


def pieces_of(name, request, token_ids, stop=(), cut_off=False):
    codec = codec_of(name)
    reader = codec.reader(request, codec.encode(request), stop)
    pieces = []
    for token_id in token_ids:
        pieces.append(reader.push(token_id))
        if pieces[-1].stopped:
            break
    return [*pieces, reader.finish(cut_off)]


def read(name, request, reply, stop=(), cut_off=False):
    """The sum of the pieces of a reply, which is a text or token ids."""
    pieces = pieces_of(name, request, ids_of(name, reply) if isinstance(reply, str) else reply, stop, cut_off)
    return Piece(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        tuple(call for piece in pieces for call in piece.calls),
        any(piece.stopped for piece in pieces),
    )


def constraint_of(name, request):
    codec = codec_of(name)
    return codec.constraint(request, codec.encode(request), frozenset({tokenizer_of(name).eos_token_id}))


def permits(name, request, reply):
    """Whether the grammar lets the model write just this."""
    constraint = constraint_of(name, request)
    for token_id in [*ids_of(name, reply), tokenizer_of(name).eos_token_id]:
        if not constraint.allowed()[token_id]:
            return False
        constraint.accept(token_id)
    return True


def ramble(name, request, seed, limit=400):
    """The reply of a model that picks any allowed token, with a taste for punctuation. None if it does not end."""
    generator = random.Random(seed)
    constraint = constraint_of(name, request)
    token_ids = []
    while len(token_ids) < limit:
        allowed = constraint.allowed()
        liked = np.flatnonzero(allowed & _punctuation(name))
        token_id = int(generator.choice(liked if len(liked) and generator.random() < 0.6 else np.flatnonzero(allowed)))
        constraint.accept(token_id)
        if token_id == tokenizer_of(name).eos_token_id:
            return read(name, request, token_ids)
        token_ids.append(token_id)
    return None


@cache
def _punctuation(name):
    tokens = map(codec_of(name).token, range(codec_of(name).vocab_size))
    return np.array([token.special or (len(token.raw) == 1 and token.raw in b'"\\{}[],<>/\n') for token in tokens])
