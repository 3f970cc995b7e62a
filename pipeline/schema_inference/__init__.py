"""Turn a `UserConfig` into a `ModelSpec`, using a sample of the log. Start at `resolver.py`."""
