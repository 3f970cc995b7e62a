"""The Python client for TensorFlow Serving, and a development server with the same gRPC API."""

DEFAULT_MODEL = "deepfm"
DEFAULT_PORT = 8500
DEFAULT_SERVER = f"localhost:{DEFAULT_PORT}"
DEFAULT_TIMEOUT = 10.0  # seconds per request


def get_staged_model_name(model: str) -> str:
    """Return the model name under which a server serves the staged version of `model`."""
    return f"{model}-staged"
