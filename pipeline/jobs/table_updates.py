"""Reconcile a run's side tables with those that were published while it ran: a three-way merge."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pipeline.common.checks import Check
from pipeline.common.errors import UserError, build_rejection, quote_value
from pipeline.common.logging import get_logger
from pipeline.config.model_card import TableCard
from pipeline.config.model_spec import ModelSpec
from pipeline.datasets.feature_table import (
    FeatureTable,
    compute_text_digest,
    read_feature_table,
    read_table_text,
)
from pipeline.datasets.sources import InputSources
from pipeline.export.model_version import ModelVersion, get_table_path
from pipeline.io.readers.sources import list_snapshots

logger = get_logger(__name__)


@dataclass(frozen=True)
class RunTables:
    """A run's side tables, and those of the version that was live when it started.

    Attributes:
        tables: The tables that the run was given, or reused.
        cards: Their cards, with their digests, by table name.
        baseline_number: The number of that version, or 0 if there was none.
        baseline_digests: The digest of each of its tables.
    """

    tables: Sequence[FeatureTable]
    cards: Mapping[str, TableCard]
    baseline_number: int
    baseline_digests: Mapping[str, str | None]

    @classmethod
    def from_inputs(
        cls,
        tables: Sequence[FeatureTable],
        cards: Mapping[str, TableCard],
        inputs: InputSources,
        baseline: ModelVersion | None,
    ) -> Self:
        """Identify `tables`, each of which was read from `inputs` or reused from `baseline`."""
        baseline_cards = read_table_cards(baseline)
        baseline_digests = {name: card.digest for name, card in baseline_cards.items()}
        identified_cards = {}
        for table in tables:
            reused_digest = (
                None if inputs.tables.get(table.name) else baseline_digests.get(table.name)
            )
            digest = reused_digest or table.compute_digest()
            snapshots = (
                baseline_cards[table.name].snapshots
                if reused_digest
                else list_snapshots(inputs.tables.get(table.name, ()))
            )
            identified_cards[table.name] = copy.replace(
                cards[table.name], digest=digest, snapshots=snapshots, newest_time=table.newest_time
            )
        return cls(tables, identified_cards, baseline.number if baseline else 0, baseline_digests)

    @property
    def changed_names(self) -> list[str]:
        """The names of the tables whose contents differ from the baseline's."""
        return [
            name
            for name, card in self.cards.items()
            if card.digest != self.baseline_digests.get(name)
        ]

    def is_superseded(self, name: str, live_card: TableCard, live_number: int) -> bool:
        """Return whether the live table `name`, of `live_card`, is newer than this run's."""
        card, baseline_digest = self.cards[name], self.baseline_digests.get(name)
        if live_card.digest in (None, baseline_digest, card.digest):
            return False
        if card.digest == baseline_digest or card.digest in live_card.replaced:
            return True
        # This run and another both changed the table.
        if live_number < self.baseline_number:  # by a rollback, which supplies no new data
            return False
        if card.newest_time and live_card.newest_time not in (None, card.newest_time):
            return live_card.newest_time > card.newest_time
        # A refresh reads its files as it publishes, which is later than this run read its own.
        return bool(live_card.replaced)


def merge_live_tables(
    run: RunTables, live: ModelVersion | None, spec: ModelSpec, accept_outdated: bool
) -> tuple[list[FeatureTable], dict[str, TableCard]]:
    """Return the tables to publish, and their cards. Call under the registry's lock.

    Each table of `run` is replaced by that of `live`, parsed for `spec`, if that is newer.

    Raises:
        ModelRejectedError: A newer table does not fit `spec`, and `accept_outdated` is false.
    """
    tables, cards = {table.name: table for table in run.tables}, dict(run.cards)
    live_cards = read_table_cards(live)
    for name in sorted(cards.keys() & live_cards.keys()):
        assert live
        live_card = live_cards[name]
        if live_card.digest == cards[name].digest:
            cards[name] = copy.replace(cards[name], replaced=live_card.replaced)
        elif run.is_superseded(name, live_card, live.number) and (
            table := _read_newer_table(name, live, spec, accept_outdated)
        ):
            _log_replacement(name, run, live_card, live.number)
            tables[name] = table
            cards[name] = copy.replace(
                live_card, matched=cards[name].matched, newest_time=table.newest_time
            )
    return list(tables.values()), cards


def read_table_cards(version: ModelVersion | None) -> dict[str, TableCard]:
    """Return the table cards of `version`, with the digests that a card of format 2 lacks.

    A demo or unreadable version has none: the gate reports the latter.
    """
    try:
        if not version or version.card.demo:
            return {}
        cards = dict(version.card.tables)
        for name in version.card.config.tables:
            if not cards[name].digest and (file := version.find_table_file(name)):
                text = read_table_text(name, [file], version.card.config)
                cards[name] = copy.replace(cards[name], digest=compute_text_digest(text))
    except UserError:
        return {}
    return cards


def _read_newer_table(
    name: str, live: ModelVersion, spec: ModelSpec, accept_outdated: bool
) -> FeatureTable | None:
    """Return the table `name` of `live`, parsed for `spec`, or None if a failure is accepted."""
    try:
        path = get_table_path(live.state_directory, name, live.card.config)
        return read_feature_table(name, [live.find_table_file(name) or path], spec)
    except UserError as error:
        message = (
            f"table {quote_value(name)} was replaced during this run, and the new model cannot use "
            f"that of the live version {live.number}: {str(error).rstrip('.')}"
        )
        if not accept_outdated:
            raise build_rejection(
                Check.TABLE_OUTDATED,
                f"{message}. Run it again with the newest files. --accept table_outdated "
                "publishes this run's.",
                setting=f"tables.{name}",
            ) from error
        logger.warning(f"Publishing this run's table although {message}.")
        return None


def _log_replacement(name: str, run: RunTables, live_card: TableCard, live_number: int) -> None:
    message = (
        f"Table {quote_value(name)} was replaced during this run. Publishing that of the live "
        f"version {live_number}."
    )
    if name in run.changed_names and run.cards[name].digest not in live_card.replaced:
        logger.warning(f"{message} If this run's files are newer, pass them to pipeline.refresh.")
    else:
        logger.info(message)
