"""Parsers from text to typed values, shared by the readers and the client. No TensorFlow."""
