"""TF Serving's Predict, GetModelMetadata and GetModelStatus RPCs, with its status codes."""

from collections.abc import Mapping
from typing import Any

from grpc import Server, ServicerContext, StatusCode

from pipeline.common.runtime import tf

# isort: split
from tensorflow_serving.apis import model_service_pb2_grpc as model_service
from tensorflow_serving.apis import prediction_service_pb2_grpc as prediction_service
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataResponse, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse
from tensorflow_serving.apis.predict_pb2 import PredictResponse

from pipeline.config.serving_schema import SERVING_DEFAULT
from serving.server.watcher import LoadedVersion, VersionWatcher

_MAX_STATUS_CHARACTERS = 2000  # gRPC drops a status whose message exceeds 8 KiB


class ModelServicer(
    prediction_service.PredictionServiceServicer, model_service.ModelServiceServicer
):
    """Serves the version that each of `watchers` has loaded. Their keys are the model names."""

    def __init__(self, watchers: Mapping[str, VersionWatcher]) -> None:
        self._watchers = watchers

    def add_to_server(self, server: Server) -> None:
        """Register the prediction service and the model service with `server`."""
        prediction_service.add_PredictionServiceServicer_to_server(self, server)
        model_service.add_ModelServiceServicer_to_server(self, server)

    def Predict(self, request: Any, context: ServicerContext) -> PredictResponse:
        """Run the requested signature, and return all outputs or those in `output_filter`."""
        version = self._find_version(request.model_spec, context)
        signature_name = request.model_spec.signature_name or SERVING_DEFAULT
        if signature_name not in version.model.signatures:
            context.abort(
                StatusCode.FAILED_PRECONDITION, f'Signature "{signature_name}" not found.'
            )
        signature = version.model.signatures[signature_name]
        try:
            if undeclared := set(request.output_filter) - set(signature.outputs):
                raise ValueError(
                    f"output tensor alias not found in signature: {sorted(undeclared)}"
                )
            inputs = _parse_inputs({**signature.defaults, **request.inputs}, signature.inputs)
            outputs = version.model.run_signature(signature_name, inputs)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            context.abort(StatusCode.INVALID_ARGUMENT, _format_status_message(error))

        model_spec = _build_model_spec(request, version) | {"signature_name": signature_name}
        response = PredictResponse(model_spec=model_spec)
        for name in request.output_filter or outputs:
            values, proto = outputs[name], response.outputs[name]
            proto.dtype = tf.as_dtype(values.dtype).as_datatype_enum
            proto.tensor_shape.dim.add(size=len(values))
            value_field = proto.string_val if values.dtype == object else proto.float_val
            value_field.extend(values.tolist())
        return response

    def GetModelMetadata(self, request: Any, context: ServicerContext) -> GetModelMetadataResponse:
        """Return the signatures of the loaded version."""
        if set(request.metadata_field) != {"signature_def"}:
            context.abort(StatusCode.INVALID_ARGUMENT, "metadata_field must be signature_def")
        version = self._find_version(request.model_spec, context)
        signatures = SignatureDefMap(signature_def=version.model.signatures)
        response = GetModelMetadataResponse(model_spec=_build_model_spec(request, version))
        response.metadata["signature_def"].Pack(signatures)
        return response

    def GetModelStatus(self, request: Any, context: ServicerContext) -> GetModelStatusResponse:
        """Report the loaded version as available."""
        version = self._find_version(request.model_spec, context)
        status = {"version": version.number, "state": "AVAILABLE", "status": {}}
        return GetModelStatusResponse(model_version_status=[status])

    def _find_version(self, model_spec: Any, context: ServicerContext) -> LoadedVersion:
        """Return the version that `model_spec` requests, or abort the RPC with NOT_FOUND."""
        # Each `loaded_version` is read once, because the polling thread can replace it.
        versions = {
            name: version
            for name, watcher in self._watchers.items()
            if (version := watcher.loaded_version)
        }
        version = versions.get(model_spec.name)
        if not version or (
            model_spec.HasField("version") and model_spec.version.value != version.number
        ):
            available = " and ".join(
                f"version {loaded.number} of {name}" for name, loaded in versions.items()
            )
            context.abort(StatusCode.NOT_FOUND, f"Servable not found; this server has {available}")
        return versions[model_spec.name]


def _build_model_spec(request: Any, version: LoadedVersion) -> dict[str, Any]:
    """Return a response's `model_spec`: the model name in `request` and the version number."""
    return {"name": request.model_spec.name, "version": {"value": version.number}}


def _parse_inputs(protos: Mapping[str, Any], tensor_infos: Mapping[str, Any]) -> dict[str, Any]:
    """Return the TensorProtos `protos` as NumPy arrays.

    Raises:
        ValueError: Their names or dtypes differ from the signature's `tensor_infos`.
    """
    extra = sorted(set(protos) - set(tensor_infos))
    missing = sorted(set(tensor_infos) - set(protos))
    if extra or missing or not protos:
        raise ValueError(f"Sent extra: {extra}. Missing but required: {missing}.")
    inputs = {}
    for name, proto in protos.items():
        dtype = tf.as_dtype(tensor_infos[name].dtype)
        if proto.dtype != tensor_infos[name].dtype:
            raise ValueError(f"input '{name}' must be {dtype.name}")
        # TF Serving uses this parser. `tf.make_ndarray` cannot read strings in `tensor_content`.
        inputs[name] = tf.io.parse_tensor(proto.SerializeToString(), dtype).numpy()
    return inputs


def _format_status_message(error: Exception) -> str:
    """Return the end of the message of `error`, without TensorFlow's stack trace."""
    return str(error).partition("Original stack trace")[0].strip()[-_MAX_STATUS_CHARACTERS:]
