"""Build a `ModelSpec` for a unit test, without a log to infer it from."""

from pipeline.config.loader import load_config
from pipeline.config.model_spec import ModelSpec


def build_spec(settings):
    """Return the spec that `settings` declares. The label defaults to "click"."""
    return ModelSpec.from_config(load_config({"label": "click"} | settings))
