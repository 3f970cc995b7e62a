"""Runnable example requests for a served model. Their values are synthetic, never from the log."""

import json
from collections.abc import Mapping

from pipeline.config.feature_specs import (
    FeatureSpec,
    ListFeature,
    TimeFeature,
    VectorFeature,
    list_context_inputs,
)
from pipeline.parsing.values import make_example_value

type Inputs = Mapping[str, FeatureSpec]

_CLIENT_SETUP = "from serving.client import Client\n\nclient = Client('localhost:8500', 'deepfm')"
_CANDIDATE_COUNT = 2  # in an example of the `rank` signature


def has_rank_signature(inputs: Inputs) -> bool:
    """Return whether a model with these `inputs` is exported with the `rank` signature."""
    return bool(list_context_inputs(inputs))


def describe_input_tensor(feature: FeatureSpec) -> str:
    """Return the dtype that a caller sends for `feature`, with its encoding if not obvious."""
    match feature:
        case TimeFeature():
            return f"{feature.dtype}, Unix seconds"
        case ListFeature():
            return f"{feature.dtype}, the whole list as one value"
        case VectorFeature():
            return f"{feature.dtype}, [N, {feature.size}]"
        case _:
            return feature.dtype


def format_example_value(feature: FeatureSpec) -> str:
    """Return a valid value of `feature` as JSON."""
    return format_json(make_example_value(feature))


def build_curl_example(inputs: Inputs, use_rank: bool) -> str:
    """Return a shell command that calls the `rank` signature over REST, or else the default one."""
    input_lines = []
    for name, feature in inputs.items():
        row_count = _CANDIDATE_COUNT if use_rank and not feature.context else 1
        values = _make_example_values(feature, row_count)
        input_lines.append(f"  {format_json(name)}: {format_json(values)}")
    signature = '"signature_name": "rank", ' if use_rank else ""
    # The shell expands nothing in a quoted here-document, and does not limit its length.
    return "\n".join(
        [
            "curl localhost:8501/v1/models/deepfm:predict -d @- <<'END'",
            f'{{{signature}"inputs": {{',
            ",\n".join(input_lines),
            "}}",
            "END",
        ]
    )


def build_predict_example(inputs: Inputs) -> str:
    """Return Python code that calls `Client.predict` with one row."""
    row = {name: make_example_value(feature) for name, feature in inputs.items()}
    return _format_script("client.predict([row])", row=row)


def build_rank_example(inputs: Inputs) -> str:
    """Return Python code that calls `Client.rank` with a context and its candidates."""
    candidates = {
        name: _make_example_values(feature, _CANDIDATE_COUNT)
        for name, feature in inputs.items()
        if not feature.context
    }
    return _format_script(
        "client.rank(context, candidates)", context=_make_context(inputs), candidates=candidates
    )


def build_top_example(inputs: Inputs) -> str:
    """Return Python code that calls `Client.top` with a context."""
    return _format_script("client.top(context, k=10)", context=_make_context(inputs))


def format_json(value: object) -> str:
    """Return `value` as JSON, escaping non-ASCII text only if some of it is unprintable.

    Chinese stays readable, and characters that a browser or terminal could alter are escaped.
    """
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def _make_example_values(feature: FeatureSpec, row_count: int) -> list[object]:
    return [make_example_value(feature, row_index) for row_index in range(row_count)]


def _make_context(inputs: Inputs) -> dict[str, object]:
    return {
        name: make_example_value(feature) for name, feature in inputs.items() if feature.context
    }


def _format_script(call: str, **variables: Mapping[str, object]) -> str:
    """Return code that creates a client, assigns `variables`, and prints the result of `call`."""
    statements = [_CLIENT_SETUP]
    for variable, values in variables.items():
        entries = "".join(f"    {name!r}: {value!r},\n" for name, value in values.items())
        statements.append(f"{variable} = {{\n{entries}}}")
    return "\n".join([*statements, f"print({call})"])
