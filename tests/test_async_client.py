"""The asyncio client."""

import asyncio
import inspect
import threading
import time

import numpy as np
import pytest

from earmark.api import Archive, LiveAudio, NewRecording, NotFoundError, PcmFormat
from earmark.api.cancellation import raise_if_cancelled
from earmark.clients import AsyncClient
from earmark.index.matching import pipeline
from tests.conftest import build_library, cut_excerpt


def test_async_client_has_every_archive_method():
    public = {name for name, _ in inspect.getmembers(Archive) if not name.startswith("_")}
    assert public - {"restrict_collections", "is_permitted"} <= set(dir(AsyncClient))


def test_async_client_adds_streams_searches_and_raises(server):
    async def iter_items():
        for id, samples in build_library().items():
            yield NewRecording.of(samples, id=id, sample_rate=8000)

    async def iter_chunks():
        for part in np.array_split(build_library()["music/1"], 50):
            await asyncio.sleep(0)
            yield part.tobytes()

    async def main():
        async with AsyncClient(server.address) as default_client:
            client = await default_client.create_collection("a")
            assert [result.id async for result in client.add_stream(iter_items())] == list(
                build_library()
            )
            searches = (
                client.search(cut_excerpt(x, 2, 3), sample_rate=8000)
                for x in build_library().values()
            )
            assert [result.matches[0].id for result in await asyncio.gather(*searches)] == list(
                build_library()
            )
            events = client.monitor(LiveAudio(iter_chunks(), pcm=PcmFormat(8000, 1, "f32le")))
            assert [(e.kind, e.match.id) async for e in events][-1] == ("final", "music/1")
            large = await client.add(np.zeros(2_000_000, np.float32), id="large", sample_rate=8000)
            assert (
                large.duration_seconds == 250 and len([item async for item in client.list()]) == 13
            )
            with pytest.raises(NotFoundError):
                await default_client.get("large")

    asyncio.run(main())


def test_task_cancellation_stops_server_work(server, monkeypatch):
    def scan_until_cancelled(*_):
        try:
            while True:
                raise_if_cancelled()
                time.sleep(0.005)
        finally:
            stopped.set()

    async def main():
        async with AsyncClient(server.address) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(
                    client.search(build_library()["low/0"], sample_rate=8000), 0.5
                )
            assert await asyncio.to_thread(stopped.wait, 30)

    stopped = threading.Event()
    monkeypatch.setattr(pipeline, "search_windows", scan_until_cancelled)
    asyncio.run(main())


def test_monitor_cancellation_releases_stalled_source(server):
    async def main():
        async def iter_chunks():
            try:
                yield bytes(1000)
                await asyncio.Event().wait()
            finally:
                released.set()

        released = asyncio.Event()
        async with AsyncClient(server.address) as client:
            with pytest.raises(TimeoutError):
                events = client.monitor(LiveAudio(iter_chunks(), pcm=PcmFormat(8000)))
                await asyncio.wait_for(anext(events), 0.5)
            await asyncio.wait_for(released.wait(), 30)

    asyncio.run(main())
