"""The pipeline against each processor called directly, as transformers' own documentation calls it."""

import io

import av
import numpy as np
import pytest
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata

from deployments.config import Settings
from deployments.loading.tokenizers import load_processor
from deployments.media.pipeline import MediaPipeline
from deployments.protocol import MediaSource
from deployments.protocol.errors import InvalidRequest
from tests.media.samples import RED, as_base64, encode, noise, numbered_frames, video

IMAGE_MODELS = ["smolvlm", "smolvlm2", "qwen3_5", "qwen2_5", "llava", "gemma3", "idefics2"]
VIDEO_MODELS = ["smolvlm2", "qwen3_5", "qwen2_5"]
TEXT_KEYS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


def tokenizer(**tokens):
    return hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", extra_special_tokens=tokens)


@pytest.fixture(scope="module")
def models(standins, tmp_path_factory):
    built = {
        "qwen2_5": hf.Qwen2_5_VLProcessor(
            hf.Qwen2VLImageProcessor(),
            tokenizer(image_token="<|image_pad|>", video_token="<|video_pad|>"),
            hf.Qwen2VLVideoProcessor(fps=2, size={"shortest_edge": 56 * 56, "longest_edge": 224 * 224}),
        ),
        "llava": hf.LlavaProcessor(hf.CLIPImageProcessor(), tokenizer(image_token="<image>"), patch_size=14),
        "gemma3": hf.Gemma3Processor(
            hf.Gemma3ImageProcessor(), tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
        ),
        "idefics2": hf.Idefics2Processor(hf.Idefics2ImageProcessor(), tokenizer()),
    }
    models = {
        "smolvlm": {"source": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor": {"size": {"longest_edge": 1024}}},
        "smolvlm2": {
            "source": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
            "processor": {"size": {"longest_edge": 512}},
        },
        "qwen3_5": {"source": str(standins / "qwen3_5")},
    }
    for name, processor in built.items():
        processor.save_pretrained(folder := tmp_path_factory.mktemp(name))
        models[name] = {"source": str(folder)}
    return Settings(models={name: {"family": "vision", **model} for name, model in models.items()}).models


@pytest.fixture(scope="module")
def processors(models):
    return {name: load_processor(model) for name, model in models.items()}


@pytest.fixture
def prepare(models, processors, monkeypatch):
    async def prepare(model, *source, **limits):
        monkeypatch.setattr("deployments.media.pipeline.load_processor", lambda _: processors[model])
        pipeline = MediaPipeline(Settings(models=models, limits=limits))
        try:
            (media,) = await pipeline.prepare(model, [MediaSource(*source)])
        finally:
            await pipeline.close()
        return media

    return prepare


def assert_same(media, processor, **inputs):
    placeholder = getattr(processor, f"{media.kind}_token")
    expected = processor(text=[f"Look{placeholder} here"], **inputs, return_tensors="pt")
    assert processor.tokenizer(f"Look{media.replacement} here")["input_ids"] == expected["input_ids"][0].tolist()
    assert media.tensors.keys() == expected.keys() - TEXT_KEYS
    for key, tensor in media.tensors.items():
        np.testing.assert_array_equal(tensor, expected[key].numpy(), strict=True)


@pytest.mark.parametrize("model", IMAGE_MODELS)
async def test_an_image(prepare, processors, model):
    image = noise((400, 300))
    assert_same(await prepare(model, "image", encode(image)), processors[model], images=[image])


async def test_the_processor_setting_takes_effect(prepare):
    data = encode(noise((400, 300)))
    assert (await prepare("smolvlm2", "image", data)).tensors["pixel_values"].shape == (1, 1, 3, 512, 512)
    assert (await prepare("smolvlm", "image", data)).tensors["pixel_values"].shape == (1, 5, 3, 512, 512)


@pytest.mark.parametrize("model", IMAGE_MODELS)
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (1, 3), (305, 30), (201, 1), (2, 30_000)], ids=str)
async def test_odd_sizes_keep_their_colour(prepare, model, size):
    media = await prepare(model, "image", encode(Image.new("RGB", size, RED)))
    pixels = media.tensors["pixel_values"]
    channels = (
        pixels[0].reshape(3, -1)[:, 0] if pixels.ndim == 2 else pixels.reshape(-1, 3, *pixels.shape[-2:])[0, :, 0, 0]
    )
    assert np.sign(channels).tolist() == [1, -1, -1]


@pytest.mark.parametrize("model", VIDEO_MODELS)
@pytest.mark.parametrize("fps", [None, 3])
async def test_a_video_is_sampled_as_its_processor_samples(prepare, processors, model, fps):
    data = video(numbered_frames(45))
    frames = np.stack([frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(data)).decode()])
    assert_same(
        await prepare(model, "video", data, fps),
        processors[model],
        videos=[frames],
        video_metadata=[VideoMetadata(total_num_frames=45, fps=10, duration=4.5)],
        do_sample_frames=True,
        **({"fps": fps} if fps else {}),
    )


@pytest.mark.parametrize("model", VIDEO_MODELS)
async def test_a_list_of_frames_is_shown_whole(prepare, processors, model):
    frames = numbered_frames(5)
    assert_same(
        await prepare(model, "video", tuple(as_base64(encode(frame)) for frame in frames), 0.5),
        processors[model],
        videos=[frames],
        video_metadata=[VideoMetadata(total_num_frames=5, fps=0.5, duration=10, frames_indices=[0, 1, 2, 3, 4])],
        do_sample_frames=False,
    )


@pytest.mark.parametrize("model", VIDEO_MODELS)
@pytest.mark.parametrize(("count", "size"), [(1, (64, 48)), (2, (2, 2)), (3, (2000, 2))], ids=str)
async def test_short_and_odd_videos(prepare, model, count, size):
    frames = [Image.new("RGB", size, "white")] * count
    for reference in (video(frames, fps=30), tuple(as_base64(encode(frame)) for frame in frames)):
        tensors = (await prepare(model, "video", reference)).tensors
        assert tensors.get("pixel_values_videos", tensors.get("pixel_values")).min() > 0.9


async def test_the_prompt_has_the_true_times(prepare):
    data = video(numbered_frames(4), format="matroska", times=[0, 1000, 61_000, 75_000])
    qwen, smol = [(await prepare(model, "video", data)).replacement for model in ("qwen3_5", "smolvlm2")]
    assert "<0.5 seconds>" in qwen and "<68.0 seconds>" in qwen
    assert [line[11:16] for line in smol.splitlines() if "Frame from" in line] == ["00:00", "00:01", "01:01", "01:15"]


async def test_sampling_is_thinned_to_the_limit(prepare):
    media = await prepare("smolvlm2", "video", video(numbered_frames(21), fps=1), video_frames=3)
    assert media.tensors["pixel_values"].shape[1] == 3
    assert all(f"Frame from 00:{second}" in media.replacement for second in ("00", "10", "20"))


async def test_a_video_for_a_model_that_reads_only_images(prepare):
    with pytest.raises(InvalidRequest, match="'llava' does not read videos"):
        await prepare("llava", "video", video(numbered_frames(2)))
