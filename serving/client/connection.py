"""The two RPCs that the client sends to TF Serving: GetModelMetadata and Predict."""

import json
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

import grpc

from pipeline.common.errors import ArtifactError, ConfigError
from pipeline.config.serving_schema import COLUMNS_SIGNATURE, CONTRACT_FORMAT, ServingSchema
from serving.client.messages import MESSAGE_CLASSES
from serving.client.tensors import EncodedTensor
from serving.errors import ServingError

# Seconds on the monotonic clock. With None, each request gets the client's default timeout.
type Deadline = float | None

_MAX_TIMEOUT_SECONDS = 1e9


class PredictResult(NamedTuple):
    """The output tensors of a Predict response, and the model version that computed them."""

    version: int
    outputs: Mapping[str, Any]  # a TensorProto for each output name


def validate_timeout(timeout: float) -> None:
    """Raise `ConfigError` unless `timeout` is a positive, finite number of seconds."""
    if not 0 < timeout < _MAX_TIMEOUT_SECONDS:
        raise ConfigError(f"timeout must be finite and positive, not {timeout}", setting="timeout")


def compute_deadline(timeout: float | None) -> Deadline:
    """Return the deadline `timeout` seconds from now, or None if `timeout` is None."""
    if timeout is None:
        return None
    validate_timeout(timeout)
    return time.monotonic() + timeout


class ModelConnection:
    """Sends RPCs for one model, optionally pinned to `version`. Failures raise `ServingError`."""

    def __init__(
        self,
        call_method: Callable[[str, Any, float], Awaitable[Any]],
        server: str,
        model: str,
        version: int | None,
        default_timeout: float,
    ) -> None:
        self._call_method = call_method
        self._default_timeout = default_timeout
        self._model_spec = MESSAGE_CLASSES["ModelSpec"](name=model)
        self._description = f"model '{model}' at {server}"
        if version is not None:
            self._model_spec.version.value = version
            self._description = f"version {version} of {self._description}"

    async def fetch_schema(self, deadline: Deadline) -> tuple[int, ServingSchema]:
        """Return the number and the serving schema of the version that responds."""
        request = MESSAGE_CLASSES["GetModelMetadataRequest"](
            model_spec=self._model_spec, metadata_field=["signature_def"]
        )
        response = await self._send_request("GetModelMetadata", request, deadline)
        serialized = response.metadata["signature_def"].value
        signatures = MESSAGE_CLASSES["SignatureDefMap"].FromString(serialized).signature_def
        try:
            schema_json = signatures[COLUMNS_SIGNATURE].defaults["json"].string_val[0]
            # The format is checked first, because a newer schema may fail validation.
            if json.loads(schema_json)["format"] > CONTRACT_FORMAT:
                raise ArtifactError(
                    f"{self._description} is from a newer release; upgrade this client"
                )
            schema = ServingSchema.model_validate_json(schema_json)
        except (LookupError, ValueError, TypeError) as error:
            raise ArtifactError(
                f"{self._description} has no serving schema that this client can read; "
                "export it with this release's `python -m pipeline.train_export`"
            ) from error
        return response.model_spec.version.value, schema

    async def call_signature(
        self,
        signature: str,
        inputs: Mapping[str, EncodedTensor],
        output_names: Iterable[str],
        deadline: Deadline,
    ) -> PredictResult:
        """Run `signature` on `inputs` with a Predict RPC, and return only `output_names`."""
        request = MESSAGE_CLASSES["PredictRequest"](
            model_spec=self._model_spec, output_filter=output_names
        )
        request.model_spec.signature_name = signature
        input_protos = request.inputs
        for name, (dtype, row_count, content, value_shape) in inputs.items():
            proto = input_protos[name]
            proto.dtype = dtype
            proto.tensor_shape.dim.add().size = row_count
            for size in value_shape:
                proto.tensor_shape.dim.add().size = size
            proto.tensor_content = content
        response = await self._send_request("Predict", request, deadline)
        return PredictResult(response.model_spec.version.value, response.outputs)

    async def _send_request(self, method: str, request: Any, deadline: Deadline) -> Any:
        timeout = self._default_timeout if deadline is None else deadline - time.monotonic()
        if timeout <= 0:  # gRPC would still send it, and a fast response can precede its timer
            raise ServingError(
                self._description,
                grpc.StatusCode.DEADLINE_EXCEEDED,
                "the deadline expired before the request was sent",
            )
        try:
            return await self._call_method(method, request, timeout)
        except grpc.RpcError as error:
            raise ServingError(self._description, error.code(), error.details() or "") from None
