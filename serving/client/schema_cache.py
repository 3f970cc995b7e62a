"""Caches the serving schema, and refreshes it when the server switches to another version."""

from collections.abc import Awaitable, Callable

import grpc

from pipeline.common.errors import ArtifactError, UserError
from pipeline.config.serving_schema import ServingSchema
from serving.client.connection import Deadline, ModelConnection, PredictResult
from serving.client.encoding import RequestEncoder
from serving.errors import ServingError

_MAX_ATTEMPTS = 4
_MAX_CACHED_VERSIONS = 16  # in addition to the one that was fetched last
# What TF Serving returns for inputs, or a signature, that the served version does not have.
_SCHEMA_MISMATCH_CODES = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION


class SchemaCache:
    """The `RequestEncoder` of each recent model version.

    It is thread-safe without a lock, because each attribute is replaced and never mutated.
    """

    def __init__(self, connection: ModelConnection) -> None:
        self._connection = connection
        self._current_encoder: RequestEncoder | None = None
        self._encoders_by_version: dict[int, RequestEncoder] = {}

    async def refresh_encoder(self, deadline: Deadline) -> RequestEncoder:
        """Fetch the served schema, and return its encoder, which becomes the current one."""
        version, schema = await self._connection.fetch_schema(deadline)
        encoder = self._current_encoder
        if encoder is None or encoder.schema != schema:
            encoder = RequestEncoder.from_schema(schema)
        recent_entries = list(self._encoders_by_version.items())[-_MAX_CACHED_VERSIONS:]
        self._encoders_by_version = dict([*recent_entries, (version, encoder)])
        self._current_encoder = encoder
        return encoder

    async def call_with_retry(
        self,
        send_request: Callable[[RequestEncoder], Awaitable[PredictResult]],
        is_compatible: Callable[[ServingSchema, ServingSchema], bool],
        deadline: Deadline,
    ) -> tuple[ServingSchema, PredictResult]:
        """Call `send_request` until it was encoded correctly for the version that responded.

        Args:
            send_request: Encodes a request with the encoder that it is passed, and sends it.
            is_compatible: Whether the request means the same under two schemas.
            deadline: For any requests that refresh the schema.

        Returns:
            The schema with which the request was encoded, and the response.
        """
        for _ in range(_MAX_ATTEMPTS):
            encoder = self._current_encoder or await self.refresh_encoder(deadline)
            try:
                result = await send_request(encoder)
            except UserError as error:
                if _is_possible_schema_mismatch(error):
                    refreshed_encoder = await self.refresh_encoder(deadline)
                    if refreshed_encoder.schema != encoder.schema:
                        continue
                raise
            # Some changes, such as a new list separator, cause no error on the server.
            served_encoder = await self._find_version_encoder(result.version, deadline)
            if served_encoder is encoder or (
                served_encoder and is_compatible(served_encoder.schema, encoder.schema)
            ):
                return encoder.schema, result
            self._current_encoder = served_encoder
        raise ArtifactError(
            f"the model's inputs changed on each of {_MAX_ATTEMPTS} attempts; "
            "check that its replicas serve the same version"
        )

    async def _find_version_encoder(
        self, version: int, deadline: Deadline
    ) -> RequestEncoder | None:
        """Return the encoder of `version`, fetching it if necessary, or None if that fails."""
        for _ in range(_MAX_ATTEMPTS):  # during a rollout, a replica on another version may respond
            if version in self._encoders_by_version:
                break
            await self.refresh_encoder(deadline)
        return self._encoders_by_version.get(version)


def _is_possible_schema_mismatch(error: UserError) -> bool:
    """Return whether a stale cached schema could cause `error`, in encoding or on the server."""
    return not isinstance(error, ServingError) or error.code in _SCHEMA_MISMATCH_CODES
