"""The asyncio client."""

from collections.abc import Iterable
from typing import Any, Self, overload

from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.config.serving_schema import ServingSchema
from serving.client.base import BaseClient
from serving.client.encoding import Context
from serving.client.prediction_client import FloatArray, OutputNames
from serving.client.transport import AsyncTransport


class AsyncClient(BaseClient[AsyncTransport]):
    """The methods of `Client`, as coroutines. Create one instance and share it between tasks."""

    _transport_class = AsyncTransport

    @overload
    async def predict(
        self, rows: Any, *, output: str = ..., timeout: float | None = ...
    ) -> FloatArray: ...
    @overload
    async def predict(
        self, rows: Any, *, output: OutputNames, timeout: float | None = ...
    ) -> Scores: ...
    async def predict(
        self,
        rows: Any,
        *,
        output: str | OutputNames = PROBABILITY_OUTPUT,
        timeout: float | None = None,
    ) -> Any:
        """Return predictions [N] for `rows`; see `Client.predict`."""
        return await self._prediction_client.rank_candidates({}, rows, output, timeout)

    @overload
    async def rank(
        self, context: Context, candidates: Any, *, output: str = ..., timeout: float | None = ...
    ) -> FloatArray: ...
    @overload
    async def rank(
        self, context: Context, candidates: Any, *, output: OutputNames, timeout: float | None = ...
    ) -> Scores: ...
    async def rank(
        self,
        context: Context,
        candidates: Any,
        *,
        output: str | OutputNames = PROBABILITY_OUTPUT,
        timeout: float | None = None,
    ) -> Any:
        """Return predictions [N] for `candidates` in one `context`; see `Client.rank`."""
        return await self._prediction_client.rank_candidates(context, candidates, output, timeout)

    async def top(
        self,
        context: Context,
        k: int = 10,
        exclude: Iterable[Any] = (),
        output: str | OutputNames | None = None,
        *,
        timeout: float | None = None,
    ) -> tuple[list[str], Any]:
        """Return the ids and scores of the top `k` catalogue items; see `Client.top`."""
        return await self._prediction_client.retrieve_top_k(context, k, exclude, output, timeout)

    async def schema(self, *, timeout: float | None = None) -> ServingSchema:
        """Fetch the served model's inputs and outputs."""
        return await self._prediction_client.fetch_schema(timeout)

    async def close(self) -> None:
        """Close the gRPC channel of the running event loop."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
