"""The commands as Python functions. Data is a data frame, an Arrow table, or paths and URLs.

The functions import the pipeline when they are called, so that `serving.client`, which shares this
package, does not depend on it.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.loader import DEFAULT_EXPORT_DIR, load_config
from pipeline.config.outputs import PROBABILITY_OUTPUT

if TYPE_CHECKING:
    import numpy as np

    from pipeline.evaluation.results import Evaluation
    from pipeline.io.readers.sources import Source
    from pipeline.jobs.options import Published

type Data = Source | list[Source]
type ConfigSource = str | Path | Mapping[str, Any] | None


def train(
    train: Data | None = None,
    label: str | list[str] | None = None,
    *,
    valid: Data | None = None,
    test: Data | None = None,
    tables: Mapping[str, Data] | None = None,
    catalogue: str | None = None,
    where: str | None = None,
    config: ConfigSource = None,
    export_dir: str | Path = DEFAULT_EXPORT_DIR,
    seed: int | None = None,
    warm_start: bool = False,
    stage: bool = False,
    accept: str | Sequence[str] = (),
    force: bool = False,
    keep_versions: int | None = None,
    temp_dir: str | Path | None = None,
) -> Published:
    """Train a model and publish it as the next version, as `python -m pipeline.train_export` does.

    Args:
        train: The training log. Default: a generated demo log.
        label: The binary column to predict, or a list whose first entry is the main label.
        valid: Validation rows, which are never trained on. Default: held out of `train`.
        test: Test rows, which are only evaluated.
        tables: Side tables by name, which are joined to the log by key.
        catalogue: The side table that the `top` signature retrieves items from.
        where: A SQL row filter for `train`, `valid` and `test`.
        config: The path of a TOML file, or its contents as a dict. Other arguments override it.
        export_dir: The directory of numbered versions.
        seed: The random seed.
        warm_start: Continue from the live version's weights, on new rows.
        stage: Serve the version as NAME-staged until it is promoted.
        accept: The names of the gate's checks to publish despite.
        force: Publish despite a breaking change of inputs or a rejection by the gate.
        keep_versions: Delete all but this many of the newest versions.
        temp_dir: The directory for temporary files.

    Raises:
        UserError: An argument or the data is invalid, or the gate rejected the model.
    """
    from pipeline.jobs.inputs import resolve_inputs
    from pipeline.jobs.options import RunOptions, parse_accepted_checks
    from pipeline.jobs.train import train_and_publish

    if keep_versions is not None and keep_versions < 1:
        raise ConfigError("keep_versions must be 1 or more", setting="keep_versions")
    options = RunOptions(
        Path(export_dir),
        _to_path(temp_dir),
        warm_start,
        force,
        keep_versions,
        stage,
        parse_accepted_checks(accept),
    )
    inputs, user_config = resolve_inputs(
        load_config(config, label=label, catalogue=catalogue, training={"seed": seed}),
        _list_sources(train),
        _list_sources(valid),
        _list_sources(test),
        {name: _list_sources(table) for name, table in (tables or {}).items()},
        where,
    )
    return train_and_publish(inputs, user_config, options)


def score(
    data: Data,
    model: str | Path = DEFAULT_EXPORT_DIR,
    *,
    where: str | None = None,
    output: str = PROBABILITY_OUTPUT,
    config: ConfigSource = None,
) -> np.ndarray:
    """Return one float32 prediction for each row of `data`, in order.

    Args:
        data: The rows to score.
        model: One version, or an export directory for its live version.
        where: A SQL row filter.
        output: The name of the model output to return.
        config: A config whose `[data]` section overrides the model's reader settings.
    """
    import numpy as np

    from pipeline.export.model_version import ModelVersion
    from pipeline.io.prediction_writer import iter_predictions
    from pipeline.io.readers.sources import expand_sources

    sources = expand_sources(_list_sources(data), where)

    # This imports TensorFlow, which takes seconds, so errors in file names come first.
    from pipeline.jobs.predict import load_predictor

    predictor = load_predictor(ModelVersion.from_path(Path(model)), load_config(config), sources)
    schema = predictor.schema
    if output not in schema.outputs:
        raise ConfigError(
            f"there is no output {quote_value(output)} among {quote_value(schema.outputs)}",
            setting="output",
        )
    batches = iter_predictions(
        predictor.predict_batch, schema, sources, event_time=predictor.event_time
    )
    return np.concatenate([batch[output] for batch in batches])


def measure(
    data: Data,
    model: str | Path = DEFAULT_EXPORT_DIR,
    *,
    where: str | None = None,
    against: str | Path | None = None,
    by: str | Sequence[str] = (),
    report: str | Path | None = None,
    negative_keep_rate: float = 1,
    config: ConfigSource = None,
    temp_dir: str | Path | None = None,
) -> Evaluation:
    """Return a model's metrics and feature drift on `data`, as `python -m pipeline.evaluate` does.

    Args:
        data: The rows to evaluate on. Without the label, only drift and the mean score result.
        model: One version, or an export directory for its live version.
        where: A SQL row filter.
        against: A second model, for a paired comparison on the same rows.
        by: The columns to slice the metrics by.
        report: The path of an HTML report to write.
        negative_keep_rate: The fraction of negatives that `data` retains after down-sampling.
        config: A config whose `[data]` section overrides the model's reader settings.
        temp_dir: The directory for temporary files.
    """
    from pipeline.export.model_version import ModelVersion
    from pipeline.io.readers.sources import expand_sources
    from pipeline.jobs.evaluate import EvaluationRequest, evaluate_model

    validated_rate = load_config(None, negative_keep_rate=negative_keep_rate).negative_keep_rate
    request = EvaluationRequest(
        version=ModelVersion.from_path(Path(model)),
        against=ModelVersion.from_path(Path(against)) if against else None,
        by=[by] if isinstance(by, str) else by,
        negative_keep_rate=validated_rate,
    )
    sources = expand_sources(_list_sources(data), where)
    return evaluate_model(
        request, load_config(config), sources, _to_path(report), _to_path(temp_dir)
    )


def _to_path(path: str | Path | None) -> Path | None:
    return Path(path) if path else None


def _list_sources(data: Data | None) -> list[Source]:
    """Return `data`, which is one source, a list of sources or None, as a list."""
    if isinstance(data, list | tuple):
        if not data:
            raise ConfigError("the list of files is empty")
        return list(data)
    return [] if data is None else [data]
