"""Resolve the paths, globs, URLs and data frames that a user names into a run's input sources."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

from pydantic import TypeAdapter

from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError
from pipeline.common.logging import get_logger
from pipeline.config.loader import load_config, merge_settings
from pipeline.config.model_card import TableSnapshot
from pipeline.config.sections import TableSettings
from pipeline.config.user_config import UserConfig
from pipeline.datasets.sources import InputSources
from pipeline.io.demo import DEMO_CATALOGUE, DEMO_CONFIG, generate_demo_items, generate_demo_log
from pipeline.io.readers.files import InputFile
from pipeline.io.readers.listing import FileLister
from pipeline.io.readers.sources import Source, expand_sources, list_snapshots

logger = get_logger(__name__)

_SNAPSHOTS_ADAPTER = TypeAdapter(list[TableSnapshot])


def resolve_inputs(
    config: UserConfig,
    train: Sequence[Source],
    valid: Sequence[Source] = (),
    test: Sequence[Source] = (),
    tables: Mapping[str, Sequence[Source]] = {},
    where: str | None = None,
    snapshots: Sequence[TableSnapshot] = (),
) -> tuple[InputSources, UserConfig]:
    """List the files of each source, and return them with `config` updated to name all `tables`.

    If `train` is empty, return the generated demo log and its config. `where` is a SQL row filter
    for `train`, `valid` and `test`. A Delta or Iceberg table is read at its entry in `snapshots`,
    and otherwise at its current snapshot.
    """
    if where is not None and not train:
        raise ConfigError(
            "--where requires training files; name them with --train", setting="--where"
        )
    resolve_again = partial(resolve_inputs, config, train, valid, test, tables, where)
    lister = FileLister(snapshots)
    train, valid, test = (expand_sources(paths, where, lister) for paths in (train, valid, test))
    config = config.replace(tables=dict.fromkeys(tables, TableSettings()) | config.tables)
    table_sources = {
        name: expand_sources(tables.get(name, table.files), lister=lister)
        for name, table in config.tables.items()
    }
    if train:
        _require_disjoint_files(train, [*valid, *test])
        inputs = InputSources(
            train, valid, test, table_sources, list_at=lambda pinned: resolve_again(pinned)[0]
        )
        return inputs, config
    if valid or test or table_sources or config.label not in (None, DEMO_CONFIG["label"]):
        raise ConfigError("name the training files with --train", setting="--train")
    logger.info("No --train was given, so this run uses a generated demo log.")
    return _generate_demo_inputs(config)


def align_snapshots(inputs: InputSources, cluster: Cluster) -> InputSources:
    """Return `inputs` at the chief's snapshots: a table can change while the workers start."""
    sources = chain(inputs.train, inputs.valid, inputs.test, *inputs.tables.values())
    snapshots = list_snapshots(sources)
    messages = cluster.all_gather_bytes(_SNAPSHOTS_ADAPTER.dump_json(snapshots))
    chief_snapshots = _SNAPSHOTS_ADAPTER.validate_json(messages[0])
    if chief_snapshots == snapshots or not inputs.list_at:
        return inputs
    return inputs.list_at(chief_snapshots)


def _require_disjoint_files(train: Sequence[Source], evaluation: Sequence[Source]) -> None:
    """Raise `ConfigError` if a validation or test file is also a training file."""
    evaluation_files = [source for source in evaluation if isinstance(source, InputFile)]
    if not evaluation_files:
        return
    train_identities = {source.identity for source in train if isinstance(source, InputFile)}
    for file in evaluation_files:
        if file.identity in train_identities:
            raise ConfigError(
                f"{file.display_name} is under --train too. Evaluate on rows that are not.",
                setting="--train",
                path=file.display_name,
            )


def _generate_demo_inputs(config: UserConfig) -> tuple[InputSources, UserConfig]:
    """Return the demo log and catalogue, and their config overridden by the user's `config`."""
    demo_settings = merge_settings(DEMO_CONFIG, DEMO_CATALOGUE)
    user_settings = config.model_dump(exclude_unset=True, exclude={"tables"})
    inputs = InputSources(
        [generate_demo_log()], tables={"items": [generate_demo_items()]}, is_demo=True
    )
    return inputs, load_config(merge_settings(demo_settings, user_settings))
