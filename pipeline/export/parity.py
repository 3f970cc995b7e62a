"""The parity check: an export must load, and must score as the trained model does."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import call

import numpy as np
import pyarrow as pa

from pipeline.common.concurrency import map_in_parallel
from pipeline.common.errors import UserError
from pipeline.common.runtime import tf
from pipeline.config.model_spec import ModelSpec
from pipeline.config.outputs import Scores
from pipeline.config.serving_schema import EXCLUDE, IDS, SERVING_DEFAULT, TOP, TOP_K, ServingSchema
from pipeline.export.loader import LoadedModel, verify_warmup_checksums
from pipeline.export.paths import WARMUP_FILE
from pipeline.export.serving_model import ServingModel
from pipeline.export.signatures import list_scoring_signatures
from pipeline.io.batches import set_column
from pipeline.parsing.values import as_numpy, get_missing_value

TOLERANCE = 1e-5  # absolute for outputs of up to 1, and relative for larger ones
_MAX_CHECKED_ROWS = 2000
_CHECKED_TOP_K = 5


def find_export_error(
    load_model: Callable[[], LoadedModel], serving_model: ServingModel, rows: pa.RecordBatch
) -> str | None:
    """Return why the export of `serving_model` must not be served, or `None` if it may be.

    `load_model` loads the export. Each signature is compared with the reference implementation on
    the parsed `rows`, and on one row in which every feature is missing.
    """
    if not all(np.isfinite(array).all() for array in serving_model.parameters.values()):
        return "some of its weights are not finite"
    try:
        loaded_model = load_model()
        verify_warmup_checksums(loaded_model.directory / WARMUP_FILE)
        return _find_score_mismatch(loaded_model, serving_model, rows)
    except (UserError, tf.errors.OpError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return f"its export does not load and run ({reason})"


def _find_score_mismatch(
    loaded_model: LoadedModel, serving_model: ServingModel, rows: pa.RecordBatch
) -> str | None:
    """Describe the first signature of `loaded_model` that disagrees with `serving_model`."""
    spec = serving_model.spec
    rows = _append_missing_row(rows.slice(0, _MAX_CHECKED_ROWS), spec)
    for signature, context in list_scoring_signatures(spec).items():
        for name in context:
            rows = set_column(rows, name, rows[name].take(np.zeros(len(rows), np.int32)))
        rows = serving_model.join_served_tables(rows)
        # The gate calls `predict_batch` next, and any other set of feeds would be optimized anew.
        predict_exported = partial(loaded_model.predict_batch, rows)
        if context:
            predict_exported = partial(
                _predict_with_context, loaded_model, signature, context, rows
            )
        predict_expected = partial(serving_model.predict_batches, [rows])
        actual, expected = map_in_parallel(call, [predict_exported, predict_expected])
        errors = [
            np.abs(actual[name] - values) / np.abs(values).clip(min=1)
            for name, values in expected.items()
        ]
        max_error = np.max(errors)
        if not max_error <= TOLERANCE:  # also if it is NaN
            return (
                f"its signature {signature} differs from the trainer's scores by {max_error:.2g}, "
                f"and the tolerance is {TOLERANCE:g}"
            )
    if spec.catalogue and not _is_top_consistent(loaded_model, serving_model, rows):
        return f"its signature {TOP} does not return the items that {SERVING_DEFAULT} ranks highest"
    return None


def _predict_with_context(
    loaded_model: LoadedModel, signature: str, context: Sequence[str], rows: pa.RecordBatch
) -> Scores:
    """Run `signature` on `rows`, with only the first row's value of each input in `context`."""
    inputs = _to_input_arrays(rows, loaded_model.schema.columns)
    context_inputs = {name: inputs[name][:1] for name in context}
    return loaded_model.run_signature(signature, inputs | context_inputs)


def _is_top_consistent(
    loaded_model: LoadedModel, serving_model: ServingModel, rows: pa.RecordBatch
) -> bool:
    """Return whether `top` agrees with `serving_default` for the context of the first of `rows`.

    Its items must have the same scores, and no other catalogue item in `rows` may score higher.
    """
    spec, key = serving_model.spec, str(serving_model.spec.catalogue_key)
    inputs = _to_input_arrays(rows, spec.inputs)
    row_ids = inputs.pop(key)
    context = {name: values[:1] for name, values in inputs.items()}
    arguments = {TOP_K: np.array([_CHECKED_TOP_K]), EXCLUDE: np.empty(0, object)}
    top_outputs = loaded_model.run_signature(TOP, context | arguments)
    ranking_output = ServingSchema.from_spec(spec).ranking_output
    top_ids, top_scores = top_outputs[IDS], top_outputs[ranking_output]

    tables = serving_model.feature_space.feature_tables
    catalogue = next(table for table in tables if table.name == spec.catalogue)
    is_other_item = (catalogue.find_batch_row_indices(rows) >= 0) & ~np.isin(row_ids, top_ids)
    ids = np.concatenate([top_ids, row_ids[is_other_item]])
    tiled_context = {name: values.repeat(len(ids), axis=0) for name, values in context.items()}
    scores = loaded_model.run_signature(SERVING_DEFAULT, tiled_context | {key: ids})[ranking_output]
    expected_scores, other_scores = np.split(scores, [len(top_ids)])
    margin = TOLERANCE * max(1, np.abs(scores).max())
    has_equal_scores = np.abs(expected_scores - top_scores).max() <= margin
    return bool(has_equal_scores and other_scores.max(initial=-np.inf) <= top_scores.min() + margin)


def _append_missing_row(rows: pa.RecordBatch, spec: ModelSpec) -> pa.RecordBatch:
    """Return the features of `rows`, and one more row in which all of them are missing."""
    columns = {}
    for name, feature in spec.columns.items():
        values = pa.concat_arrays([rows[name].dictionary_decode(), get_missing_value(feature)])
        columns[name] = values.dictionary_encode()
    return pa.record_batch(columns)


def _to_input_arrays(rows: pa.RecordBatch, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Return the columns `names` of `rows` in NumPy, with strings as bytes, as in the outputs."""
    arrays = {}
    for name in names:
        values = rows[name].dictionary_decode()
        arrays[name] = as_numpy(values.cast(pa.binary()) if values.type == pa.string() else values)
    return arrays
