"""Read files as the commands do, and return plain Python values."""

import tempfile
from pathlib import Path

import pyarrow as pa

from pipeline.common.cluster import Cluster
from pipeline.config.loader import load_config
from pipeline.datasets.baseline import BaselineState
from pipeline.datasets.examples import parse_log
from pipeline.datasets.sources import InputSources, read_log
from pipeline.datasets.splits import split_dataset
from pipeline.io.batch_parser import read_parsed_batches
from pipeline.io.batches import (
    FILE_COLUMN,
    IDENTITY_COLUMN,
    LINE_COLUMN,
    ROW_HASH_COLUMN,
    SIGNATURE_COLUMN,
)
from pipeline.io.readers.bad_rows import BadRowTracker
from pipeline.io.readers.sources import read_sources
from pipeline.io.source_columns import to_text_batch
from pipeline.jobs.inputs import resolve_inputs
from pipeline.jobs.schema import infer_schema
from pipeline.schema_inference.resolver import resolve_schema


def read_text_table(*sources, columns=None, **data):
    settings = load_config({"data": data}).data
    bad_rows = BadRowTracker(settings.max_bad_rows)
    table = pa.Table.from_batches(
        map(to_text_batch, read_sources(sources, settings, bad_rows, columns))
    )
    bad_rows.finish_reading()
    return table


def read_text_columns(*sources, **options):
    return read_text_table(*sources, **options).drop_columns([FILE_COLUMN, LINE_COLUMN]).to_pydict()


def read_line_numbers(*sources, **options):
    return read_text_table(*sources, **options)[LINE_COLUMN].to_pylist()


def infer_config(source, **settings):
    config = load_config(settings)
    return resolve_schema(read_text_table(source, **config.data.model_dump()), config).spec


def read_log_and_schema(source, directory, settings, tables=None):
    """Run the first two stages on `source`, with temporary files under `directory`."""
    inputs, config = resolve_inputs(load_config(settings), [source], tables=tables or {})
    temp_directory = Path(tempfile.mkdtemp(dir=directory))
    log = read_log(inputs.train, config, temp_directory, Cluster())
    return log, infer_schema(log, inputs, config)


def split_source(source, directory, settings):
    """Return the `DatasetSplits` of a first training run on `source`."""
    log, schema = read_log_and_schema(source, directory, settings)
    temp_directory = Path(tempfile.mkdtemp(dir=directory))
    inputs = InputSources([source])
    return split_dataset(log, schema, inputs, BaselineState(), temp_directory, Cluster())


def read_training_data(source, directory, **settings):
    """Return the spec that training infers from `source`, and its parsed columns."""
    log, schema = read_log_and_schema(source, directory, settings)
    spool = parse_log(log, schema, Path(tempfile.mkdtemp(dir=directory)) / "train")
    rows = pa.Table.from_batches(spool)
    hash_columns = [ROW_HASH_COLUMN, IDENTITY_COLUMN, SIGNATURE_COLUMN]
    return schema.spec, rows.drop_columns([FILE_COLUMN, LINE_COLUMN, *hash_columns]).to_pydict()


def read_parsed_columns(source, spec, labelled=True):
    table = pa.Table.from_batches(read_parsed_batches([source], spec, labelled))
    return table.drop_columns([FILE_COLUMN, LINE_COLUMN]).to_pydict()
