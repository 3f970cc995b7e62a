"""The gRPC channel's settings: load balancing, retries and TLS."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import grpc

from pipeline.common.errors import ConfigError
from serving.client.messages import SERVICE_NAME

type FilePath = str | Path

_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [
        {
            "name": [{"service": SERVICE_NAME}],
            "retryPolicy": {
                "maxAttempts": 5,
                "initialBackoff": "0.05s",
                "maxBackoff": "1s",
                "backoffMultiplier": 2,
                # TF Serving returns RESOURCE_EXHAUSTED when all its threads are busy.
                "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
            },
        }
    ],
}

_CHANNEL_OPTIONS = {
    "grpc.service_config": json.dumps(_SERVICE_CONFIG),
    "grpc.max_receive_message_length": -1,  # unlimited
    # By default, a request over 256 KiB is not retried, and 1,000 wide rows exceed that.
    "grpc.per_rpc_retry_buffer_size": 64 << 20,
    # By default, reconnecting to a restarted server can take two minutes.
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 2000,
    # An `https_proxy` for web traffic would intercept calls to localhost, and hide the replicas.
    "grpc.enable_http_proxy": 0,
}


@dataclass(frozen=True)
class ChannelSettings:
    """A gRPC target and its TLS credentials, from which channels are opened."""

    target: str
    credentials: grpc.ChannelCredentials | None  # None for plaintext

    @classmethod
    def from_options(
        cls,
        server: str,
        tls: bool,
        ca: FilePath | None,
        cert: FilePath | None,
        key: FilePath | None,
    ) -> Self:
        """Validate the `Client` options with these names, and read their PEM files."""
        if server.startswith(("http://", "https://")):
            raise ConfigError(
                f"server '{server}' is a URL; give the gRPC address, such as localhost:8500",
                setting="server",
            )
        if bool(cert) != bool(key):
            raise ConfigError(
                "mutual TLS requires both cert and key", setting="key" if cert else "cert"
            )
        if not (tls or ca or cert):
            return cls(server, None)
        credentials = grpc.ssl_channel_credentials(
            root_certificates=_read_pem(ca),
            private_key=_read_pem(key),
            certificate_chain=_read_pem(cert),
        )
        return cls(server, credentials)

    def open_channel(self, grpc_module: ModuleType) -> Any:
        """Return a new channel of `grpc_module`, which is `grpc` or `grpc.aio`."""
        options = list(_CHANNEL_OPTIONS.items())
        if self.credentials is None:
            return grpc_module.insecure_channel(self.target, options)
        return grpc_module.secure_channel(self.target, self.credentials, options)


def _read_pem(path: FilePath | None) -> bytes | None:
    return Path(path).read_bytes() if path else None
