"""Blocking and asyncio gRPC transports. Both are awaitable, so their callers are written once."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

import grpc

from serving.client.channel import ChannelSettings
from serving.client.messages import MESSAGE_CLASSES, SERVICE_NAME


@dataclass(frozen=True)
class _Stub:
    """A channel, and a callable for each PredictionService method that the client uses."""

    channel: Any
    methods: dict[str, Callable[..., Any]]

    @classmethod
    def from_channel(cls, channel: Any) -> Self:
        """Bind the methods of the prediction service to the gRPC `channel`."""
        methods = {
            name: channel.unary_unary(
                f"/{SERVICE_NAME}/{name}",
                MESSAGE_CLASSES[f"{name}Request"].SerializeToString,
                MESSAGE_CLASSES[f"{name}Response"].FromString,
            )
            for name in ("GetModelMetadata", "Predict")
        }
        return cls(channel, methods)


class BlockingTransport:
    """A transport whose coroutine blocks and never suspends, so `run_sync` needs no event loop."""

    def __init__(self, settings: ChannelSettings) -> None:
        self._stub = _Stub.from_channel(settings.open_channel(grpc))  # connects on first use

    async def call_method(self, method: str, request: Any, timeout: float) -> Any:
        """Send `request` to the RPC `method`, and wait up to `timeout` seconds for the response."""
        return self._stub.methods[method](request, timeout=timeout)

    def close(self) -> None:
        self._stub.channel.close()


def run_sync[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Return the result of a `coroutine` that awaits only `BlockingTransport` calls."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("a blocking call was suspended")


class AsyncTransport:
    """A transport that opens one channel for each event loop, on first use.

    A `grpc.aio` channel is bound to one loop, and a client may be created before any loop runs.
    """

    def __init__(self, settings: ChannelSettings) -> None:
        self._settings = settings
        self._stubs: dict[asyncio.AbstractEventLoop, _Stub] = {}

    async def call_method(self, method: str, request: Any, timeout: float) -> Any:
        """Send `request` to the RPC `method`, and wait up to `timeout` seconds for the response."""
        return await self._get_stub().methods[method](request, timeout=timeout)

    async def close(self) -> None:
        await self._get_stub().channel.close()

    def _get_stub(self) -> _Stub:
        """Return the running loop's stub. Creating one discards those of closed loops."""
        running_loop = asyncio.get_running_loop()
        stub = self._stubs.get(running_loop)
        if stub is None:
            stub = _Stub.from_channel(self._settings.open_channel(grpc.aio))
            open_stubs = {loop: stub for loop, stub in self._stubs.items() if not loop.is_closed()}
            self._stubs = open_stubs | {running_loop: stub}
        return stub
