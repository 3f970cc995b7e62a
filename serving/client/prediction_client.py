"""The logic of the client's methods, written once as coroutines for both transports."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.common.errors import ConfigError, DataError, quote_value
from pipeline.config.outputs import Scores
from pipeline.config.serving_schema import IDS, RANK, SERVING_DEFAULT, TOP, ServingSchema
from serving.client.connection import ModelConnection, PredictResult, compute_deadline
from serving.client.encoding import Context, RequestEncoder
from serving.client.rows import InputRows
from serving.client.schema_cache import SchemaCache
from serving.client.tensors import read_floats, read_strings
from serving.errors import ServingError

type FloatArray = NDArray[np.float32]
type OutputNames = list[str] | tuple[str, ...]

_MAX_K = 2**31 - 1  # an int32 in the request
# With server-side batching, TF Serving rejects `rank`'s mix of [1] and [N] inputs with this text.
_BATCHING_ERROR_TEXT = "equal 0th-dimension size"


class PredictionClient:
    """Validates arguments, splits rows into requests, and decodes the responses."""

    def __init__(self, connection: ModelConnection, batch_size: int) -> None:
        self._connection = connection
        self._schema_cache = SchemaCache(connection)
        self._batch_size = batch_size
        self._has_server_batching = False  # until the server rejects a `rank` request

    async def fetch_schema(self, timeout: float | None) -> ServingSchema:
        """Return the serving schema from the server, and update the cache with it."""
        encoder = await self._schema_cache.refresh_encoder(compute_deadline(timeout))
        return encoder.schema

    async def rank_candidates(
        self, context: Context, candidates: Any, output: str | OutputNames, timeout: float | None
    ) -> FloatArray | Scores:
        """Implement `Client.rank`, and with an empty `context`, `Client.predict`."""
        deadline = compute_deadline(timeout)
        _validate_context(context)
        rows = InputRows.from_data(candidates)
        output_names = _list_output_names(output)
        call_signature = self._connection.call_signature

        async def send_batch(row_range: range, encoder: RequestEncoder) -> PredictResult:
            _validate_output_names(output_names, encoder.schema)
            # A batching server would accept one-candidate `rank` requests, and merge the contexts
            # of several callers.
            if (
                len(row_range) > 1
                and not self._has_server_batching
                and encoder.can_use_rank(context, rows, row_range)
            ):
                tensors = encoder.encode_rows(context, rows, row_range, use_rank=True)
                try:
                    return await call_signature(RANK, tensors, output_names, deadline)
                except ServingError as error:
                    if _BATCHING_ERROR_TEXT not in error.details:
                        raise
                    self._has_server_batching = True
            tensors = encoder.encode_rows(context, rows, row_range, use_rank=False)
            return await call_signature(SERVING_DEFAULT, tensors, output_names, deadline)

        scores = {name: np.empty(rows.row_count, np.float32) for name in output_names}
        for start in range(0, rows.row_count, self._batch_size):
            stop = min(start + self._batch_size, rows.row_count)
            _, result = await self._schema_cache.call_with_retry(
                partial(send_batch, range(start, stop)), _has_same_inputs, deadline
            )
            for name in output_names:
                scores[name][start:stop] = read_floats(result.outputs[name])
        return scores[output] if isinstance(output, str) else scores

    async def retrieve_top_k(
        self,
        context: Context,
        k: int,
        exclude: Iterable[Any],
        output: str | OutputNames | None,
        timeout: float | None,
    ) -> tuple[list[str], FloatArray | Scores]:
        """Implement `Client.top`."""
        deadline = compute_deadline(timeout)
        _validate_context(context)
        if not isinstance(k, int | np.integer) or not 0 < k <= _MAX_K:
            raise ConfigError(
                f"k must be an integer from 1 to {_MAX_K:,}, not {quote_value(k)}", setting="k"
            )
        if isinstance(exclude, str | bytes) or not isinstance(exclude, Iterable):
            raise ConfigError(
                f"exclude must be a list of ids, not {quote_value(exclude)}", setting="exclude"
            )
        excluded_ids = exclude.tolist() if isinstance(exclude, np.ndarray) else list(exclude)

        def resolve_output(schema: ServingSchema) -> str | OutputNames:
            return schema.ranking_output if output is None else output

        async def send_query(encoder: RequestEncoder) -> PredictResult:
            tensors = encoder.encode_top_k_query(context, k, excluded_ids)
            names = _list_output_names(resolve_output(encoder.schema))
            _validate_output_names(names, encoder.schema)
            return await self._connection.call_signature(TOP, tensors, [IDS, *names], deadline)

        schema, result = await self._schema_cache.call_with_retry(
            send_query, _has_same_inputs_and_ranking, deadline
        )
        resolved_output = resolve_output(schema)
        scores = {
            name: read_floats(result.outputs[name]).copy()
            for name in _list_output_names(resolved_output)
        }
        ids = read_strings(result.outputs[IDS])
        return ids, scores[resolved_output] if isinstance(resolved_output, str) else scores


def _has_same_inputs(first: ServingSchema, second: ServingSchema) -> bool:
    return first.columns == second.columns


def _has_same_inputs_and_ranking(first: ServingSchema, second: ServingSchema) -> bool:
    return _has_same_inputs(first, second) and first.ranking_output == second.ranking_output


def _validate_context(context: Context) -> None:
    if not isinstance(context, Mapping):
        raise DataError(
            f"context must be one dict, not {type(context).__name__}", setting="context"
        )


def _list_output_names(output: str | OutputNames) -> list[str]:
    """Return the names in an `output` argument, without duplicates, which TF Serving rejects."""
    if isinstance(output, str):
        return [output]
    is_name_list = isinstance(output, Sequence) and all(isinstance(name, str) for name in output)
    if not is_name_list or not output:
        raise ConfigError(
            f"output must be a name or a list of names, not {quote_value(output)}", setting="output"
        )
    return list(dict.fromkeys(output))


def _validate_output_names(names: list[str], schema: ServingSchema) -> None:
    for name in names:
        if name not in schema.outputs:
            available = ", ".join(map(repr, schema.outputs))
            raise ConfigError(
                f"the model has no output {quote_value(name)}; it has {available}", setting="output"
            )
