"""The soak's clients. Each kind of request knows its right answer, and anything else is written down as a failure."""

import asyncio
import json
import random
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from benchmarks.soak_requests import CHAT, COMPLETIONS
from tests.media.samples import as_base64, encode, noise, transparent_png

HEALTH_SECONDS = 10
BURST_PAUSE_SECONDS = 15
RETRY_AFTER_SECONDS = 1
LEAK = re.compile(r"Traceback|site-packages|/tmp/")


@dataclass(frozen=True, eq=False)
class Question:
    model: str
    text: str
    truth: str = ""  # a word that the answer must hold
    picture: Image.Image | None = None
    seed: int | None = None  # sampled if set, else greedy


TEXTS = (
    Question("chat", "What is the capital of France?", "paris"),
    Question("chat", "Read this list. " + "One apple, two pears, three plums. " * 12 + "Which fruit came first?"),
    Question("chat", "Tell me a story.", seed=1),
    Question("t5", "Translate to German: The house is wonderful.", "haus"),
    Question("t5", "Write a sentence about the sea.", seed=2),
)
PICTURES = tuple(
    Question("vision", "What colour is this image? Answer in one word.", colour, Image.new("RGB", (320, 240), colour))
    for colour in ("red", "blue")
)
# For a model with small random weights, which gets through many more images than a real one can on a CPU.
NOISES = tuple(Question("tiny", "Describe it.", picture=noise((160 + 32 * seed, 160), seed)) for seed in range(4))


def _chat(model: str, text: str, image: str | None = None, **options: Any) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": text}]
    return {"model": model, "messages": [{"role": "user", "content": parts if image else text}]} | options


# A path, a body, and the status and the words of its refusal.
BAD_REQUESTS: tuple[tuple[str, Any, int, str], ...] = (
    (CHAT, b'{"messages": [', 400, "JSON"),
    (CHAT, b"[" * 5000 + b"]" * 5000, 400, "limits.json_depth"),
    (CHAT, _chat("nobody", "Hi"), 404, "nobody"),
    (CHAT, _chat("chat", "Hi", top_p=2), 400, "top_p"),
    (CHAT, _chat("chat", "Hi", n=10_000), 400, "limits.n"),
    (CHAT, _chat("chat", "word " * 9000), 400, "maximum context length"),
    (CHAT, _chat("chat", "Hi", as_base64(encode(noise()))), 400, "image"),
    (CHAT, _chat("tiny", "Hi", as_base64(encode(noise())[:200])), 400, "damaged"),
    (CHAT, _chat("tiny", "Hi", as_base64(transparent_png(12_000, 10_001, rows=1))), 400, "limits.pixels"),
    (CHAT, _chat("tiny", "Hi", as_base64(b"%PDF-1.7")), 400, "PDF"),
    ("/models/t5", {"inputs": "Hi", "parameters": {"max_new_tokens": -1}}, 422, "max_new_tokens"),
    ("/models/t5/generate", {"inputs": 7}, 422, "inputs"),
)


class WrongReply(Exception):
    pass


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, capacity: int) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()  # by kind of request and by outcome
        self.failures: list[str] = []
        self.health_seconds: list[float] = []
        self._session = session
        self._capacity = capacity
        self._random = random.Random(0)
        self._answers: dict[Question, str] = {}

    async def learn_answers(self, questions: tuple[Question, ...] = (*TEXTS, *PICTURES, *NOISES)) -> None:
        """Each question is asked once on the idle server. Under load it must get the very same text."""
        for question in questions:
            answer = await self._ask(question, stream=False)
            if not answer or question.truth not in answer.lower():
                raise WrongReply(f"{question.model} answered {answer!r} to {question.text!r} on the idle server")
            self._answers[question] = answer

    async def run(self, seconds: float) -> None:
        """Returns once the last request that began within that time has ended."""
        deadline = time.monotonic() + seconds

        async def repeat(kind: str, request: Callable[[], Awaitable[str]], pause: float) -> None:
            while time.monotonic() < deadline:
                await self._count(kind, request())
                await asyncio.sleep(min(pause, deadline - time.monotonic()))

        async def bursts() -> None:
            while time.monotonic() + BURST_PAUSE_SECONDS < deadline:
                await asyncio.sleep(BURST_PAUSE_SECONDS)
                questions = self._random.choice((TEXTS[:3], TEXTS[3:], NOISES))
                await asyncio.gather(
                    *(self._count("burst", self.ask_any(questions)) for _ in range(10 * self._capacity))
                )

        await asyncio.gather(
            *(repeat("text", lambda: self.ask_any(TEXTS), 0.2) for _ in range(2)),
            *(repeat("image", lambda: self.ask_any(NOISES), 0.05) for _ in range(3)),
            repeat("image", lambda: self.ask_any(PICTURES), 5),
            repeat("bad", self._bad, 0.25),
            *(repeat("disconnect", self._disconnect, 0.5) for _ in range(2)),
            repeat("health", self._health, 0.25),
            bursts(),
        )

    async def crowd(self, questions: tuple[Question, ...], clients: int, seconds: float) -> None:
        """Each client asks again as soon as it has an answer, or after a 429 when its Retry-After has passed."""
        deadline = time.monotonic() + seconds

        async def client() -> None:
            while time.monotonic() < deadline:
                if await self._count("crowd", self.ask_any(questions)) != "right":
                    await asyncio.sleep(RETRY_AFTER_SECONDS)

        async def watch() -> None:
            while time.monotonic() < deadline:
                await self._count("health", self._health())
                await asyncio.sleep(0.25)

        await asyncio.gather(watch(), *(client() for _ in range(clients)))

    async def _count(self, kind: str, request: Awaitable[str]) -> str:
        try:
            outcome = await request
        except (WrongReply, aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            outcome = "failed"
            self.failures.append(f"{kind}: {error!r}"[:400])
        self.outcomes[kind, outcome] += 1
        return outcome

    async def ask_any(self, questions: tuple[Question, ...]) -> str:
        question = self._random.choice(questions)
        answer = await self._ask(question, stream=self._random.random() < 0.5)
        if answer is None:
            return "overloaded"
        if answer != self._answers[question]:
            raise WrongReply(f"{question.model} answered {answer!r}, and {self._answers[question]!r} when idle")
        return "right"

    async def _ask(self, question: Question, stream: bool, **options: Any) -> str | None:
        """None stands for a well-formed 429."""
        options = {"max_tokens": 8, "stream": stream, "seed": question.seed} | options
        options["temperature"] = 0 if question.seed is None else 0.8
        if question.model == "t5":
            path, body = COMPLETIONS, {"model": "t5", "prompt": question.text} | options
        else:
            image = question.picture and self._as_new_file(question.picture)
            path, body = CHAT, _chat(question.model, question.text, image, **options)
        async with self._session.post(path, json=body) as response:
            text = await response.text()
        if response.status == 429 and "Retry-After" in response.headers and json.loads(text)["error"]["message"]:
            return None
        if response.status != 200 or (stream and not text.endswith("data: [DONE]\n\n")):
            raise WrongReply(f"{question.model} answered {response.status}: {text[-300:]}")
        replies = re.findall(r"^data: (\{.*)", text, re.MULTILINE) if stream else [text]
        return "".join(_text_of(choice) for reply in replies for choice in json.loads(reply)["choices"])

    def _as_new_file(self, picture: Image.Image) -> str:
        """The same pixels in bytes that no cache has seen."""
        note = PngInfo()
        note.add_text("Comment", str(self._random.random()))
        return as_base64(encode(picture, pnginfo=note, compress_level=1))

    async def _bad(self) -> str:
        path, body, status, words = self._random.choice(BAD_REQUESTS)
        async with self._session.post(path, data=body if isinstance(body, bytes) else json.dumps(body)) as response:
            text = await response.text()
        if response.status == 429:  # what only the model can refuse has to get to it first
            return "overloaded"
        if response.status != status or words not in str(json.loads(text)["error"]) or LEAK.search(text):
            raise WrongReply(f"expected {status} with {words!r}, got {response.status}: {text}")
        return "refused"

    async def _disconnect(self) -> str:
        """Leaves at any stage: while the image is decoded, in the queue, or in the middle of a long reply."""
        question = self._random.choice((*TEXTS, *NOISES))
        with suppress(TimeoutError):
            async with asyncio.timeout(10 ** self._random.uniform(-2, 0.3)):
                answer = await self._ask(question, self._random.random() < 0.5, max_tokens=400, ignore_eos=True)
            if answer is None:
                return "overloaded"
            if not answer.startswith(self._answers[question].rstrip("\ufffd")):
                raise WrongReply(f"{question.model} began {answer[:80]!r}, and {self._answers[question]!r} when idle")
            return "right"
        return "left"

    async def _health(self) -> str:
        start = time.monotonic()
        async with asyncio.timeout(HEALTH_SECONDS), self._session.get("/health", raise_for_status=True) as response:
            await response.read()
        self.health_seconds.append(time.monotonic() - start)
        return "right"


def _text_of(choice: dict[str, Any]) -> str:
    said = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or said.get("content") or said.get("reasoning_content") or ""
