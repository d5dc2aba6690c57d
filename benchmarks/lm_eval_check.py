"""Runs lm-eval's `local-completions` against a real server, and compares its log-likelihoods with transformers'.

pip install "lm-eval[api]"
python -m benchmarks.lm_eval_check [--source HUB_ID]
"""

import argparse
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.server import running_server

TOLERANCE = 1e-3
# A shared opening of more than a page, so that the prefix cache has its chance to spoil the scores.
OPENING = "The following are questions of general knowledge, each followed by its correct answer in a few words.\n\n"
QUESTIONS = [  # the first answer is the right one
    ("What is the capital of France?", ["Paris", "Lyon", "São Paulo", "the city of Berlin"]),
    ("What do bees make?", ["Honey and wax", "Milk", "Silk", "Paper clips"]),
    ("How many legs has a spider?", ["Eight", "Six", "Two", "128"]),
    ("Which planet is closest to the Sun?", ["Mercury", "Neptune", "The Moon", "Jupiter"]),
    ("At what temperature does water boil?", ["100 °C", "0 °C", "37 °C", "1,000 °C"]),
    ("Who wrote Hamlet?", ["William Shakespeare", "Jane Austen", "Homer", "Charles Dickens"]),
    ("What is the Japanese name of Tokyo?", ["東京", "北京", "Kyoto", "서울"]),
    ("Which gas do plants take from the air?", ["Carbon dioxide", "Helium", "Neon", "Methane"]),
    ("What is the largest ocean?", ["The Pacific", "The Atlantic", "The Arctic", "Lake Baikal"]),
    ("Which keyword defines a function in Python?", ["def", "func", "function()", "fn"]),
]


def evaluate(url: str, source: str) -> dict[str, Any]:
    rows = [{"question": question, "choices": choices, "label": 0} for question, choices in QUESTIONS]
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": OPENING,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    return lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": source, "base_url": f"{url}/v1/completions", "tokenizer_backend": "huggingface"},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=8,
        bootstrap_iters=0,
    )


@torch.no_grad()
def score(model: Any, tokenizer: Any, context: str, continuation: str) -> tuple[float, bool]:
    """The continuation's log-likelihood, and whether greedy decoding would write it."""
    start = len(tokenizer.encode(context, add_special_tokens=False))
    tokens = torch.tensor(tokenizer.encode(context + continuation, add_special_tokens=False))
    logprobs = model(tokens[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, tokens[start:, None]).sum().item(), logprobs.argmax(-1).equal(tokens[start:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal model on the Hub")
    source = parser.parse_args().source
    with running_server({"models": {"model": {"family": "causal", "source": source, "dtype": "float32"}}}) as server:
        results = evaluate(server.url, source)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    pairs = [
        (served, score(model, tokenizer, *arguments))
        for sample in results["samples"]["quiz"]
        for arguments, served in zip(sample["arguments"], sample["filtered_resps"], strict=True)
    ]
    largest = max(abs(served[0] - expected[0]) for served, expected in pairs)
    disagreeing = sum(served[1] != expected[1] for served, expected in pairs)
    print(f"{source}: accuracy {results['results']['quiz']['acc,none']:.2f} on {len(QUESTIONS)} questions")
    print(f"{len(pairs)} log-likelihoods, at most {largest:.1e} from transformers'; {disagreeing} greedy flags differ")
    if largest > TOLERANCE or disagreeing:
        raise SystemExit(f"They must be within {TOLERANCE:g}, with the same greedy flags.")


if __name__ == "__main__":
    main()
