"""Train DeepFM on a raw click log and export a SavedModel. TensorFlow is imported on first use."""

from pipeline.api import measure, score, train
from pipeline.common.errors import UserError

__all__ = ["UserError", "measure", "score", "train"]
