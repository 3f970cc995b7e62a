"""Score raw rows on TensorFlow Serving, from Python or the command line, without TensorFlow."""

from serving.client.asynchronous import AsyncClient
from serving.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
