"""Decide which counters a run has: the declared ones, the live version's, or those that gain."""

from heapq import nlargest

from pydantic import TypeAdapter

from pipeline.common.cluster import Cluster
from pipeline.common.errors import ConfigError, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_spec import ModelSpec
from pipeline.config.sections import CounterSettings
from pipeline.datasets.counters.keys import list_key_features
from pipeline.datasets.counters.sample import iter_samples
from pipeline.datasets.counters.selection import MAX_CHOSEN_COUNTERS, Keys, select_counters
from pipeline.io.spool import Spool

logger = get_logger(__name__)

_GAINS_ADAPTER = TypeAdapter(list[tuple[Keys, float]])


def inherit_counters(spec: ModelSpec, baseline_spec: ModelSpec | None) -> ModelSpec:
    """Return `spec` with its declared counters, or else with those of `baseline_spec` that fit it.

    Raises:
        ConfigError: A declared counter does not fit `spec`.
    """
    for name, counter in (spec.counters or {}).items():
        if problem := _find_problem(name, counter, spec):
            raise ConfigError(f"counters.{name}: {problem}", setting=f"counters.{name}")
    if spec.counters is not None or not baseline_spec or baseline_spec.counters is None:
        return spec
    counters = {}
    for name, counter in baseline_spec.counters.items():
        if problem := _find_problem(name, counter, spec):
            logger.warning(f"Dropping the live version's counter {quote_value(name)}: {problem}.")
        else:
            counters[name] = counter
    return spec.replace(counters=counters)


def choose_counters(
    rows: Spool, spec: ModelSpec, end_time: int | None, cluster: Cluster
) -> ModelSpec:
    """Return `spec` with the counters that clearly gain on a sample of all workers' `rows`."""
    gains: dict[Keys, float] = {}
    for sample in iter_samples(rows, spec, end_time, cluster):
        # Only the chief chooses, because different CPUs round differently.
        message = _GAINS_ADAPTER.dump_json(
            list(select_counters(sample, gains).items()) if cluster.is_chief else []
        )
        gains.update(_GAINS_ADAPTER.validate_json(cluster.all_gather_bytes(message)[0]))
        if not gains:
            break
    counters: dict[str, CounterSettings] = {}
    # The network learns part of what a single id gains, so those are the first to be left out.
    for keys in nlargest(MAX_CHOSEN_COUNTERS, gains, key=lambda keys: (len(keys) > 1, gains[keys])):
        name = "_".join(keys)
        counter = CounterSettings(keys=list(keys))
        if not _find_problem(name, counter, spec):
            counters[name] = counter
            logger.info(
                f"Counting by {' and '.join(map(quote_value, keys))}, which lowers a small "
                f"model's log loss on held-out rows by {gains[keys]:.1%}."
            )
    return spec.replace(counters=counters)


def _find_problem(name: str, counter: CounterSettings, spec: ModelSpec) -> str | None:
    """Return why `spec` cannot have `counter` under `name`, or None if it can."""
    key_features = list_key_features(spec)
    for key in counter.keys:
        if key not in key_features:
            return (
                f"its key {quote_value(key)} must be a categorical, index, multi-valued or numeric "
                "feature without serve_as"
            )
    for feature_name in spec.list_counter_features(name):
        if feature_name in spec.columns:
            return f"its feature {quote_value(feature_name)} has the name of a column; rename one"
    return None
