"""The names of a model's outputs. `models/heads.py` computes each as float32 [B]."""

from collections.abc import Iterable

import numpy as np

from pipeline.config.model_spec import ModelSpec

PROBABILITY_OUTPUT = "probability"  # of the main label
SCORE_OUTPUT = "score"  # the `[score]` formula, if the model has one

Scores = dict[str, np.ndarray]  # the [B] predictions, by output name


def get_head_output_name(spec: ModelSpec, label: str) -> str:
    """Return the output of the head for `label`, which is conditional on its parent label."""
    parent_label = spec.get_label(label).given
    return f"{label}_given_{parent_label}" if parent_label else label


def list_label_outputs(spec: ModelSpec) -> list[str]:
    """Return each label's unconditional and conditional outputs; none if there is one label."""
    if len(spec.label_names) == 1:
        return []
    outputs = []
    for label in spec.label_names:
        outputs.append(label)
        if spec.get_label(label).given:
            outputs.append(get_head_output_name(spec, label))
    return outputs


def list_output_names(spec: ModelSpec) -> list[str]:
    """Return the outputs that every signature of a model with `spec` returns."""
    outputs = [PROBABILITY_OUTPUT, *list_label_outputs(spec)]
    if spec.score is not None:
        outputs.append(SCORE_OUTPUT)
    return outputs


def concatenate_scores(batches: Iterable[Scores]) -> Scores:
    """Concatenate each output over `batches`, which must not be empty."""
    batches = list(batches)
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
