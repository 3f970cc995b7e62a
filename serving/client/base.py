"""The constructor that `Client` and `AsyncClient` have in common."""

from pipeline.common.errors import ConfigError
from serving import DEFAULT_MODEL, DEFAULT_SERVER, DEFAULT_TIMEOUT
from serving.client.channel import ChannelSettings, FilePath
from serving.client.connection import ModelConnection, validate_timeout
from serving.client.prediction_client import PredictionClient
from serving.client.transport import AsyncTransport, BlockingTransport

_MAX_VERSION = 2**63 - 1  # an int64 in the request


class BaseClient[Transport: (BlockingTransport, AsyncTransport)]:
    """Validates a client's options, and builds its `PredictionClient` on a `Transport`."""

    _transport_class: type[Transport]

    def __init__(
        self,
        server: str = DEFAULT_SERVER,
        model: str = DEFAULT_MODEL,
        *,
        version: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        batch_size: int = 1000,
        tls: bool = False,
        ca: FilePath | None = None,
        cert: FilePath | None = None,
        key: FilePath | None = None,
    ) -> None:
        """Create a client, which connects on its first call.

        Args:
            server: HOST:PORT, or a gRPC target with replicas, such as `dns:///deepfm:8500`.
            model: The name under which the server serves the model.
            version: The version to pin. By default, the client follows the latest one.
            timeout: Seconds for each request, including retries. A method's `timeout` replaces
                it, and applies to the whole call, however many requests that takes.
            batch_size: The maximum number of rows in a request. With server-side batching,
                TF Serving rejects more than 1,000 by default.
            tls: Whether to use TLS, with the public root CAs. `ca` and `cert` imply it.
            ca: A PEM file of the certificate authority to trust instead.
            cert: A PEM file of the client certificate, for mutual TLS.
            key: A PEM file of the private key of `cert`.
        """
        validate_timeout(timeout)
        if not batch_size > 0:
            raise ConfigError(
                f"batch_size must be positive, not {batch_size}", setting="batch_size"
            )
        if version is not None and not 0 <= version <= _MAX_VERSION:
            raise ConfigError(f"{version} is not a version number", setting="version")
        channel_settings = ChannelSettings.from_options(server, tls, ca, cert, key)
        self._transport: Transport = self._transport_class(channel_settings)
        connection = ModelConnection(self._transport.call_method, server, model, version, timeout)
        self._prediction_client = PredictionClient(connection, batch_size)
