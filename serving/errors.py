"""The error that the client raises for a failed RPC."""

from grpc import StatusCode

from pipeline.common.errors import TransientError, UserError

_STATUS_MESSAGES = {
    StatusCode.UNAVAILABLE: (
        "the server is unreachable; check the address and the TLS settings, "
        "or start a server with `docker compose up` or `python -m serving.server`"
    ),
    StatusCode.DEADLINE_EXCEEDED: "the request timed out; raise the timeout or send fewer rows",
    StatusCode.RESOURCE_EXHAUSTED: "the server is overloaded; raise its --grpc_max_threads",
    StatusCode.NOT_FOUND: "it is not served there; check the model name and version",
    StatusCode.UNIMPLEMENTED: "that is not TF Serving's gRPC port; check the address",
}
_TRANSIENT_CODES = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.RESOURCE_EXHAUSTED,
)


class ServingError(UserError):
    """The server was unreachable, timed out or rejected a request.

    Attributes:
        where: The model, version and server address, as text.
        code: The gRPC status code.
        details: The gRPC status message.
    """

    def __init__(self, where: str, code: StatusCode, details: str) -> None:
        super().__init__(where, code, details)  # so that unpickling gets all three arguments
        self.where = where
        self.code = code
        self.details = details
        if code in _TRANSIENT_CODES:
            self.exit_code = TransientError.exit_code

    def __str__(self) -> str:
        message = _STATUS_MESSAGES.get(self.code, "the server rejected the request")
        return f"{self.where}: {message} ({self.code.name}: {self.details})"
