"""The script that we replace: one `generate` call at a time, greedy, behind FastAPI.

python -m benchmarks.baseline SOURCE PORT
"""

import base64
import io
import sys
import threading
from typing import Any

import torch
import transformers as hf
from PIL import Image

from benchmarks.workloads import Body


class Baseline:
    def __init__(self, source: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        config = hf.AutoConfig.from_pretrained(source)
        sees = hasattr(config, "vision_config")
        loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        loader = hf.AutoModelForImageTextToText if sees else loader
        self._model = loader.from_pretrained(source, dtype=dtype).to(device).eval()
        self._processor = (hf.AutoProcessor if sees else hf.AutoTokenizer).from_pretrained(source)
        self._turn = threading.Lock()

    def complete(self, body: Body) -> dict[str, Any]:
        """Never stops at an end token, as `ignore_eos` asks."""
        with self._turn, torch.inference_mode():
            inputs = self._processor(**self._read(body), return_tensors="pt").to(self._model.device)
            ids = self._model.generate(**inputs, do_sample=False, max_new_tokens=body["max_tokens"], eos_token_id=None)
        prompt_tokens = inputs["input_ids"].shape[1]
        new = ids[0, 1 if self._model.config.is_encoder_decoder else prompt_tokens :]
        return {
            "choices": [{"text": self._processor.decode(new, skip_special_tokens=True)}],
            "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": len(new)},
        }

    def _read(self, body: Body) -> dict[str, Any]:
        if "prompt" in body:
            return {"text": [body["prompt"]]}
        images = []
        for part in (part for message in body["messages"] for part in message["content"]):
            if part["type"] == "image_url":
                data = base64.b64decode(part.pop("image_url")["url"].partition(",")[2])
                images.append(Image.open(io.BytesIO(data)).convert("RGB"))
                part["type"] = "image"
        text = self._processor.apply_chat_template(body["messages"], tokenize=False, add_generation_prompt=True)
        return {"text": [text], "images": images}


if __name__ == "__main__":
    import uvicorn
    from fastapi import FastAPI

    app, baseline = FastAPI(), Baseline(sys.argv[1])
    app.get("/health")(lambda: {})
    app.post("/v1/completions")(baseline.complete)
    app.post("/v1/chat/completions")(baseline.complete)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
