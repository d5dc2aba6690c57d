import asyncio
import threading

import pytest
from aiohttp import web

from deployments.config import ModelSettings, Settings
from deployments.loading.tokenizers import load_processor
from deployments.media.pipeline import MediaPipeline, ModelVersion
from deployments.media.processor import MediaProcessor
from deployments.protocol import MediaSource
from deployments.protocol.errors import InvalidRequest, Unavailable
from tests.media.samples import as_base64, encode, noise, numbered_frames, video

FIRST, SECOND, THIRD = (MediaSource("image", encode(noise((64, 64), seed))) for seed in range(3))
VIDEO = MediaSource("video", video(numbered_frames(20)))
IMAGE_MEGABYTES = 16 * 1536 * 4 / 2**20  # of the tensor that Qwen3.5 makes of each


@pytest.fixture(scope="module")
def qwen(standins):
    model = ModelSettings(family="vision", source=str(standins / "qwen3_5"))
    return model, load_processor(model)


@pytest.fixture
async def make_pipeline(qwen, monkeypatch):
    model, processor = qwen
    monkeypatch.setattr(
        "deployments.media.pipeline.load_processor",
        lambda other: processor if other == model else load_processor(other),
    )
    pipelines = []

    def make(models=None, cache_mb=256, **limits):
        settings = Settings(
            models=(models or {}) | {"qwen": model}, images={"cpus": 2, "cache_mb": cache_mb}, limits=limits
        )
        pipelines.append(MediaPipeline(settings))
        return pipelines[-1]

    yield make
    for pipeline in pipelines:
        await pipeline.close()


@pytest.fixture
def gate(monkeypatch):
    """Holds the threads that process the kinds in `gate.kinds` until it is set, or until their work is abandoned."""
    gate = threading.Event()
    gate.kinds, gate.started, gate.abandoned = {"image"}, [], []
    process = MediaProcessor.process

    def held(self, item, checkpoint):
        gate.started.append(item.content)
        try:
            while item.kind in gate.kinds and not gate.wait(0.005):
                checkpoint()
        except asyncio.CancelledError:
            gate.abandoned.append(item.content)
            raise
        return process(self, item, checkpoint)

    monkeypatch.setattr(MediaProcessor, "process", held)
    yield gate
    gate.set()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def start(pipeline, *sources):
    return asyncio.create_task(pipeline.prepare("qwen", list(sources)))


async def test_results_keep_their_order_and_the_cache_goes_by_content(make_pipeline, network):
    network.routes["/a"] = FIRST.reference
    pipeline = make_pipeline()
    spellings = [MediaSource("image", text) for text in (as_base64(FIRST.reference), "http://public.test/a")]
    first, clip, second, *same = await pipeline.prepare("qwen", [FIRST, VIDEO, SECOND, *spellings])
    assert [media.kind for media in (first, clip, second)] == ["image", "video", "image"]
    assert all(media is first for media in same) and second.digest != first.digest
    assert (pipeline.hits, pipeline.misses) == (2, 3)
    network.routes["/a"] = SECOND.reference
    assert (await pipeline.prepare("qwen", spellings[1:]))[0] is second


async def test_whatever_shapes_the_tensors_is_in_the_digest(make_pipeline, qwen):
    larger = qwen[0].model_copy(update={"processor": {"size": {"shortest_edge": 128 * 128}}})
    pipeline = make_pipeline({"larger": larger})
    results = await pipeline.prepare("qwen", [FIRST, VIDEO, MediaSource("video", VIDEO.reference, 5)])
    results += await pipeline.prepare("larger", [FIRST])
    assert len({media.digest for media in results}) == 4
    assert [results[index].tensors["image_grid_thw"].tolist() for index in (0, 3)] == [[[1, 4, 4]], [[1, 8, 8]]]


@pytest.mark.parametrize(("entries", "misses"), [(2.5, 4), (0, 6)])
async def test_the_cache_keeps_the_most_recently_used(make_pipeline, entries, misses):
    pipeline = make_pipeline(cache_mb=entries * IMAGE_MEGABYTES)
    for source in (FIRST, SECOND, FIRST, THIRD, FIRST, SECOND):
        await pipeline.prepare("qwen", [source])
    assert (pipeline.misses, pipeline.hits) == (misses, 6 - misses)


async def test_requests_that_arrive_together_share_the_work_although_the_first_leaves(make_pipeline, gate):
    pipeline = make_pipeline()
    first = start(pipeline, FIRST)
    await until(lambda: gate.started)
    others = [start(pipeline, FIRST) for _ in range(5)]
    await until(lambda: pipeline.hits == 5)
    first.cancel()
    await asyncio.wait([first])
    gate.set()
    assert len({id(media) for (media,) in await asyncio.gather(*others)}) == 1
    assert len(gate.started) == 1


async def test_cancelled_work_stops_or_never_starts(make_pipeline, gate):
    pipeline = make_pipeline()
    request = start(pipeline, FIRST, SECOND, THIRD)
    await until(lambda: pipeline.misses == 3 and len(gate.started) == 2)
    request.cancel()
    await until(lambda: len(gate.abandoned) == 2)
    gate.set()
    assert len(gate.started) == 2
    assert len(await pipeline.prepare("qwen", [FIRST, SECOND, THIRD])) == 3


async def test_no_image_waits_behind_videos(make_pipeline, gate):
    gate.kinds = {"video"}
    pipeline = make_pipeline()
    videos = start(pipeline, *(MediaSource("video", VIDEO.reference, fps) for fps in (1, 2, 3)))
    await until(lambda: len(gate.started) == 2)
    assert (await pipeline.prepare("qwen", [FIRST]))[0].kind == "image"
    assert not videos.done()
    gate.set()
    assert len(await videos) == 3


async def test_slow_downloads_block_nobody_and_end_with_their_requests(make_pipeline, network):
    stalled = []

    async def stall(request):
        stalled.append(request)
        await asyncio.Event().wait()
        return web.Response()

    network.routes |= {"/stall": stall, "/a": FIRST.reference}
    pipeline = make_pipeline()
    slow = [start(pipeline, MediaSource("image", "http://public.test/stall")) for _ in range(120)]
    await until(lambda: len(stalled) == 120)
    assert len(await pipeline.prepare("qwen", [MediaSource("image", "http://public.test/a")])) == 1
    for request in slow:
        request.cancel()
    await until(lambda: all(request.transport is None for request in stalled))


@pytest.mark.parametrize(
    ("sources", "limits", "cause"),
    [
        ([FIRST] * 3, {"images": 2}, r"limits\.images"),
        ([FIRST], {"pixels": 4095}, r"image 1: 64x64 .*limits\.pixels"),
        ([FIRST, SECOND], {"media_bytes": 150_000}, r"limits\.media_bytes"),
        ([VIDEO], {"video_seconds": 1}, r"limits\.video_seconds"),
        ([MediaSource("video", ("AAAA",) * 3)], {"video_frames": 2}, r"limits\.video_frames"),
        ([MediaSource("video", ("AAAA",) * 3, 1e-9)], {}, r"limits\.video_seconds"),
        ([MediaSource("video", ())], {}, "at least one"),
        ([MediaSource("video", VIDEO.reference, 0)], {}, "fps must be a positive number"),
        ([FIRST, VIDEO, MediaSource("image", b"%PDF")], {}, "image 2: the image is PDF"),
    ],
)
async def test_refusals(make_pipeline, sources, limits, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await make_pipeline(**limits).prepare("qwen", sources)


async def test_other_models_harm_no_vision_model(make_pipeline, tmp_path):
    models = {"broken": {"family": "vision", "source": str(tmp_path)}, "text": {"family": "causal", "source": "a/b"}}
    pipeline = make_pipeline(models)
    await pipeline.warm([ModelVersion("broken", ModelSettings(**models["broken"]))])
    with pytest.raises(Unavailable, match=r"'broken' failed to load.*processor_config"):
        await pipeline.prepare("broken", [FIRST])
    with pytest.raises(InvalidRequest, match="'text' reads only text"):
        await pipeline.prepare("text", [FIRST])
    assert len(await pipeline.prepare("qwen", [FIRST])) == 1
