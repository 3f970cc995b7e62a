"""The blocking client."""

from collections.abc import Iterable
from typing import Any, Self, overload

from pipeline.config.outputs import PROBABILITY_OUTPUT, Scores
from pipeline.config.serving_schema import ServingSchema
from serving.client.base import BaseClient
from serving.client.encoding import Context
from serving.client.prediction_client import FloatArray, OutputNames
from serving.client.transport import BlockingTransport, run_sync


class Client(BaseClient[BlockingTransport]):
    """A client for a model on TF Serving. Create one instance and share it between threads.

    An invalid row or argument raises `pipeline.UserError`. A failed RPC raises its subclass
    `serving.errors.ServingError`.
    """

    _transport_class = BlockingTransport

    @overload
    def predict(
        self, rows: Any, *, output: str = ..., timeout: float | None = ...
    ) -> FloatArray: ...
    @overload
    def predict(self, rows: Any, *, output: OutputNames, timeout: float | None = ...) -> Scores: ...
    def predict(
        self,
        rows: Any,
        *,
        output: str | OutputNames = PROBABILITY_OUTPUT,
        timeout: float | None = None,
    ) -> Any:
        """Return the float32 predictions [N] for N `rows`.

        Args:
            rows: Raw feature values, as a list of dicts, a dict of columns or a data frame.
            output: The model output to return. A list of names returns a dict of arrays.
            timeout: Seconds for the whole call. It replaces the client's per-request timeout.
        """
        return run_sync(self._prediction_client.rank_candidates({}, rows, output, timeout))

    @overload
    def rank(
        self, context: Context, candidates: Any, *, output: str = ..., timeout: float | None = ...
    ) -> FloatArray: ...
    @overload
    def rank(
        self, context: Context, candidates: Any, *, output: OutputNames, timeout: float | None = ...
    ) -> Scores: ...
    def rank(
        self,
        context: Context,
        candidates: Any,
        *,
        output: str | OutputNames = PROBABILITY_OUTPUT,
        timeout: float | None = None,
    ) -> Any:
        """Return the predictions [N] for N `candidates`, in their order and not sorted.

        `context` has the feature values that all candidates have in common, such as the user's.
        The other arguments are as in `predict`.
        """
        return run_sync(
            self._prediction_client.rank_candidates(context, candidates, output, timeout)
        )

    def top(
        self,
        context: Context,
        k: int = 10,
        exclude: Iterable[Any] = (),
        output: str | OutputNames | None = None,
        *,
        timeout: float | None = None,
    ) -> tuple[list[str], Any]:
        """Return the ids and scores of the top `k` catalogue items for `context`, best first.

        Items whose ids are in `exclude` are skipped. `output` selects the scores as in `predict`,
        and does not affect the order. It defaults to the output that the model ranks by.
        """
        return run_sync(
            self._prediction_client.retrieve_top_k(context, k, exclude, output, timeout)
        )

    def schema(self, *, timeout: float | None = None) -> ServingSchema:
        """Fetch the served model's inputs and outputs."""
        return run_sync(self._prediction_client.fetch_schema(timeout))

    def close(self) -> None:
        """Close the gRPC channel."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
