"""The training pipeline: from raw log files to a published model version."""

import copy
import time
from functools import partial
from pathlib import Path

from pipeline.common.checks import Check
from pipeline.common.cluster import Cluster
from pipeline.common.logging import get_logger
from pipeline.common.temp_directories import create_temp_directory, delete_in_background
from pipeline.config.user_config import UserConfig
from pipeline.datasets.row_selection import NoNewDataError
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import split_dataset
from pipeline.distributed.coordination import open_cluster, require_same_settings, run_on_chief
from pipeline.export.model_version import ModelVersion
from pipeline.jobs.baseline import (
    find_baseline,
    load_baseline_state,
    require_same_weights,
    warn_if_staged,
)
from pipeline.jobs.inputs import align_snapshots
from pipeline.jobs.options import Published, RunOptions
from pipeline.jobs.schema import infer_schema, inherit_reader_settings
from pipeline.registry.errors import ConcurrentPublishError
from pipeline.registry.model_registry import ModelRegistry

logger = get_logger(__name__)


def train_and_publish(inputs: InputSources, config: UserConfig, options: RunOptions) -> Published:
    """Train a model on `inputs`, and publish it as the next version in `options.export_dir`.

    Every worker of the cluster calls this. The baseline is the version that is being served: the
    new model keeps its inputs, is compared with it and, in a warm start, continues from it.

    Raises:
        ModelRejectedError: The gate rejected the model, and the baseline stays live. That can
            precede training, if the log lacks an input. A warm start is also rejected if its
            baseline is rolled back during the run.
    """
    registry = ModelRegistry(options.export_dir)
    if options.warm_start:
        warn_if_staged(registry)
    with open_cluster() as cluster:
        inputs = align_snapshots(inputs, cluster)
        while True:
            try:
                with create_temp_directory(options.temp_dir) as temp_directory:
                    return _run_pipeline(inputs, config, options, registry, cluster, temp_directory)
            except ConcurrentPublishError:
                logger.info("Another run published in the meantime. Restarting from its version.")


def _run_pipeline(
    inputs: InputSources,
    config: UserConfig,
    options: RunOptions,
    registry: ModelRegistry,
    cluster: Cluster,
    temp_directory: Path,
) -> Published:
    """Run each stage once. Intermediate data goes to `temp_directory`, not to memory.

    `baseline` is the version that is served at the start, and `live` the one at publication.
    `previous` is the baseline in a warm start, and otherwise None.
    """
    start_time = time.perf_counter()
    baseline = find_baseline(registry, options)
    previous = baseline if options.warm_start else None
    previous_number = previous.number if previous else 0
    accepted = options.accepted_checks

    # 1. Read the log, and infer its label, event time and feature types from a sample.
    #    Exclude the features that leak a label or identify a request.
    config = inherit_reader_settings(config, baseline)
    log = read_log(inputs.train, config, temp_directory, cluster)
    schema = infer_schema(
        log, inputs, config, baseline, options.warm_start, options.force, cluster, accepted
    )
    registry.require_writable()

    # The later stages import TensorFlow, which takes seconds, so errors in the input come first.
    from pipeline.export.serving_model import get_serve_as_values, require_in_vocabulary
    from pipeline.jobs.counter_updates import merge_live_counters
    from pipeline.jobs.export import export_model
    from pipeline.jobs.gate_baseline import open_baseline
    from pipeline.jobs.model_card import build_model_card
    from pipeline.jobs.publishing import discard_checkpoint_when_final, publish_or_reject
    from pipeline.jobs.table_updates import RunTables, merge_live_tables
    from pipeline.jobs.unchanged_log import publish_changed_tables, require_no_schema_change
    from pipeline.registry.state import read_trained_model
    from pipeline.training.fitting import open_checkpoint, train_model
    from pipeline.training.preparation import transform_dataset
    from pipeline.validation.gate import validate_model

    # 2. Parse the rows, join the side tables, drop duplicates and rows that a warm start has
    #    already trained on, and split the rest into training, validation (the newest rows, if
    #    there is an event time) and the gate's holdout. No split divides a request or a session.
    #    Choose the counters, and give each row their values from earlier days or other folds.
    run_tables = RunTables.from_inputs(schema.feature_tables, schema.table_cards, inputs, baseline)
    baseline_state = load_baseline_state(baseline, schema.spec, options)
    try:
        splits = split_dataset(
            log, schema, inputs, baseline_state, temp_directory, cluster, options.force
        )
    except NoNewDataError as error:
        assert previous
        require_no_schema_change(config, schema.spec, previous)
        logger.info(f"Version {previous.number} was already trained on these rows.")
        if inputs.valid or inputs.test:
            logger.warning(
                "No model was trained, so --valid and --test were not read, and the metrics are "
                f"those of version {previous.number}. Use pipeline.evaluate for these files."
            )
        published = publish_changed_tables(
            run_tables, previous, registry, options, config.validation, cluster
        )
        return copy.replace(published, rows=error.row_counts)

    # 3. Fit the vocabularies and bin boundaries on the training rows, and encode the examples.
    require_same_settings(cluster, schema.spec, previous_number)
    serve_as_values = get_serve_as_values(schema.spec.columns)
    previous_model = read_trained_model(previous) if previous else None
    (examples_directory := temp_directory / "examples").mkdir()
    dataset = transform_dataset(splits, previous_model, examples_directory, cluster)
    # `serve_as` fixes a feature's value in the export, as for position, so it must be a known one.
    require_in_vocabulary(serve_as_values, dataset.feature_space)

    # 4. Train DeepFM with early stopping, then on the validation rows too unless they came from
    #    --valid, and calibrate it. A killed run resumes from here.
    logger.info(
        f"Training on {splits.train_row_count:,} rows, with "
        f"{dataset.feature_space.embedding_row_count:,} embedding rows"
    )
    checkpoint = open_checkpoint(registry.checkpoint_directory, dataset, previous_number)
    training = train_model(dataset, checkpoint)

    def export_and_publish() -> int:
        # 5. Record the metrics in the model card: on the validation rows, from before the model
        #    was trained on them, and on the files of --test.
        previous_space = previous_model.feature_space if previous_model else None
        card = build_model_card(
            training, splits, schema, cluster, start_time, previous, previous_space, inputs
        )
        with (
            discard_checkpoint_when_final(checkpoint),
            registry.acquire_lock(),
            registry.create_temp_export_directory() as export_directory,
        ):
            # 6. Other runs may have published by now. Their newer side tables replace this run's,
            #    and a warm start retains the rows that they added to the counters.
            live = registry.get_live_version()
            if options.warm_start:
                require_same_weights(registry, live, previous)
            lineage, merged_splits = splits.lineage, splits
            if previous and live:  # A refresh has the same lineage, and may have pruned `previous`.
                lineage = lineage.move_segments(previous.state_directory, live.state_directory)
                merged_splits = merge_live_counters(splits, previous, live, temp_directory)
            tables, table_cards = merge_live_tables(
                run_tables, live, schema.spec, Check.TABLE_OUTDATED in accepted
            )
            card = copy.replace(card, tables=table_cards, counters=merged_splits.counters.cards)

            # 7. Write a SavedModel that takes raw columns, and check it against the trainer. Then
            #    compare the model and its data with the live version.
            with export_model(
                training.model, tables, merged_splits, lineage, export_directory
            ) as export:
                open_live = partial(open_baseline, live, schema.spec, table_cards)
                result = validate_model(export, splits, card, open_live, options.warm_start)

            # 8. Make it the next version with an atomic rename, unless the gate rejected it.
            return publish_or_reject(registry, export_directory, card, result, options).number

    with delete_in_background(examples_directory):
        number = run_on_chief(cluster, export_and_publish)
    path = registry.get_version_path(number, options.stage)
    card = ModelVersion(path).card if cluster.is_chief else None
    return Published(number, path, card, rows=splits.row_counts)
