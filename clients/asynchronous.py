"""The asyncio client: the blocking client's methods, awaited. Cancelling a task ends its call."""

import asyncio
import contextvars
import copy
import dataclasses
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, Self

from earmark.api.audio import LiveAudio
from earmark.clients.connection import on_call
from earmark.clients.remote import Client

# Each call in progress waits on a thread. This is more than a server takes at once.
_THREAD_COUNT = 512
_END: Any = object()


class _Operation:
    """One method's steps, on the client's threads, and the gRPC call that it has in progress."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads, self._context = threads, contextvars.copy_context()
        self._call: Any = None
        self._sources: list[_BlockingIterator[Any]] = []
        self._is_finished = False
        self._context.run(on_call.set, self._register_call)

    def bind[Result](
        self, method: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> Callable[[], Result]:
        kwargs = {name: self._adapt_argument(value) for name, value in kwargs.items()}
        return functools.partial(method, *map(self._adapt_argument, args), **kwargs)

    async def run_step[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self._context.run, work))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_finished = True
        self._register_call(self._call)
        for source in self._sources:
            source.cancel()

    def _adapt_argument(self, value: Any) -> Any:
        if isinstance(value, LiveAudio):
            return dataclasses.replace(value, chunks=self._adapt_argument(value.chunks))
        value = blocking(value) if isinstance(value, AsyncIterable) else value
        self._sources += [value] if isinstance(value, _BlockingIterator) else []
        return value

    def _register_call(self, call: Any) -> None:
        self._call = call
        if self._is_finished and call is not None:
            call.cancel()


def _wrap_unary[**Arguments, Result](
    method: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: Any, **kwargs: Any) -> Result:
        with _Operation(self._threads) as operation:
            return await operation.run_step(operation.bind(method, self._client, *args, **kwargs))

    return call


def _wrap_stream[**Arguments, Result](
    method: Callable[Concatenate[Client, Arguments], Iterator[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], AsyncIterator[Result]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: Any, **kwargs: Any) -> AsyncIterator[Result]:
        with _Operation(self._threads) as operation:
            results = await operation.run_step(
                operation.bind(method, self._client, *args, **kwargs)
            )
            while (result := await operation.run_step(lambda: next(results, _END))) is not _END:
                yield result

    return call


class _BlockingIterator[Result](Iterator[Result]):
    def __init__(self, items: AsyncIterable[Result]) -> None:
        self._loop, self._source = asyncio.get_running_loop(), aiter(items)
        self._pending_task: asyncio.Task[Any] | None = None
        self._is_cancelled = False

    def __next__(self) -> Result:
        item: Result = asyncio.run_coroutine_threadsafe(self._read_next(), self._loop).result()
        if item is _END:
            raise StopIteration
        return item

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._pending_task:
            self._pending_task.cancel()

    async def _read_next(self) -> Any:
        self._pending_task = asyncio.current_task()
        return _END if self._is_cancelled else await anext(self._source, _END)


def blocking[Result](items: AsyncIterable[Result]) -> Iterable[Result]:
    """Let a call read an async iterable, from its own thread. Use it inside the event loop."""
    return _BlockingIterator(items)


class AsyncClient:
    """Takes the arguments of `Client`. Items to add, and a stream's chunks, may be async.

    `progress` and `on_damage` are called on another thread.
    """

    def __init__(self, address: str, **options: Any) -> None:
        self._client = Client(address, **options)
        self._threads = ThreadPoolExecutor(_THREAD_COUNT, "earmark-client")

    def collection(self, name: str) -> Self:
        other = copy.copy(self)
        other._client = self._client.collection(name)
        return other

    async def create_collection(self, name: str, *, split_channels: bool = False) -> Self:
        await self._create_collection(name, split_channels=split_channels)
        return self.collection(name)

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)
        self._threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    _create_collection = _wrap_unary(Client.create_collection)
    delete_collection = _wrap_unary(Client.delete_collection)
    list_collections = _wrap_unary(Client.list_collections)
    add = _wrap_unary(Client.add)
    add_many = _wrap_unary(Client.add_many)
    add_stream = _wrap_stream(Client.add_stream)
    get = _wrap_unary(Client.get)
    update = _wrap_unary(Client.update)
    delete = _wrap_unary(Client.delete)
    delete_many = _wrap_unary(Client.delete_many)
    list_page = _wrap_unary(Client.list_page)
    list = _wrap_stream(Client.list)
    stats = _wrap_unary(Client.stats)
    verify = _wrap_unary(Client.verify)
    search = _wrap_unary(Client.search)
    search_batch = _wrap_unary(Client.search_batch)
    search_all = _wrap_stream(Client.search_all)
    audit = _wrap_unary(Client.audit)
    iter_audit_rows = _wrap_stream(Client.iter_audit_rows)
    search_collection = _wrap_stream(Client.search_collection)
    duplicates = _wrap_unary(Client.duplicates)
    monitor = _wrap_stream(Client.monitor)
    similar = _wrap_unary(Client.similar)
    cluster = _wrap_unary(Client.cluster)
    cluster_vectors = _wrap_unary(Client.cluster_vectors)
