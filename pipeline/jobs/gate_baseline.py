"""Load the live version for the gate's comparisons."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache

from pipeline.config.model_card import TableCard
from pipeline.config.model_spec import ModelSpec
from pipeline.export.loader import LoadedModel
from pipeline.export.model_version import TRAIN_STATE_FILE, ModelVersion
from pipeline.features.vocabulary import CountTables
from pipeline.registry.serving_state import build_unrefreshed_predictor, build_version_predictor
from pipeline.registry.state import read_feature_tables, read_trained_model
from pipeline.validation.baseline import Baseline
from pipeline.validation.run_history import RunHistory


@contextmanager
def open_baseline(
    live: ModelVersion | None, spec: ModelSpec, table_cards: Mapping[str, TableCard]
) -> Iterator[Baseline | None]:
    """Yield `live` as the baseline of a model with `spec` and `table_cards`, unless it is the demo.

    Raises:
        ArtifactError: `live` or its state is corrupt.
    """
    if not live or live.card.demo:
        yield None
        return

    @cache
    def load_value_counts() -> CountTables:
        has_state = live.find_state_file(TRAIN_STATE_FILE)
        return read_trained_model(live).value_counts if has_state else {}

    history = RunHistory.from_version(live).restrict_to_spec(spec, live.card.config)
    replaced_names = [
        name
        for name, card in live.card.tables.items()
        if name in table_cards and table_cards[name].digest != card.digest
    ]
    tables = read_feature_tables(live, replaced_names)
    with closing(LoadedModel(live.path, optimize=False)) as model:
        predict = build_version_predictor(live, model)
        if any(counter.refreshed_rows for counter in live.card.counters.values()):
            # Those rows are new to the gate, which must not score them with their own labels.
            predict = build_unrefreshed_predictor(live)
        yield Baseline(live, history, predict, tables, load_value_counts)
