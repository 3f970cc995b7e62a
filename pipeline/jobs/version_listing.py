"""List the versions in an export directory, as a table or as JSON."""

from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from pipeline.common.errors import UserError
from pipeline.common.logging import get_logger
from pipeline.config.model_card import BaselineComparison, Metrics
from pipeline.evaluation.summary import format_metric
from pipeline.export.model_version import ModelVersion, list_numbered_entries
from pipeline.jobs.promotion import check_staged_baseline
from pipeline.registry.model_registry import ModelRegistry

logger = get_logger(__name__)

_CARD_HEADER = ["created (UTC)", "rows", "valid AUC", "log loss", "test AUC"]
LISTING_HEADER = ["version", "", *_CARD_HEADER, "data"]
_OLDER_STATE = "older"


class VersionSummary(BaseModel):
    """One entry of `versions list --json`. The field names are its keys.

    An unreadable version has a `problem`, and none of the fields after it, which are from its card.
    """

    version: int
    state: str
    path: Path
    problem: str | None = None
    created: datetime | None = None
    demo: bool | None = None
    rows: int | None = None
    files: list[str] = []
    warm_started_from: int | None = None
    refreshed_from: int | None = None
    valid: Metrics | None = None
    test: Metrics | None = None
    change: BaselineComparison | None = None

    def format_row(self) -> list[object]:
        """Return this version's values for the columns of `LISTING_HEADER`."""
        state = "" if self.state == _OLDER_STATE else self.state
        if not self.valid:
            return [self.version, state, *("-" for _ in _CARD_HEADER), self.problem]
        return [
            self.version,
            state,
            f"{self.created:%Y-%m-%d %H:%M}",
            f"{self.rows:,}",
            format_metric(self.valid.auc),
            format_metric(self.valid.logloss),
            format_metric(self.test.auc if self.test else None),
            self._describe_data(),
        ]

    def _describe_data(self) -> str:
        """Return a short description of the data that produced this version."""
        if self.demo:
            return "the demo log"
        if self.refreshed_from:
            return f"version {self.refreshed_from} with a new table"
        *earlier_files, last_file = self.files
        return f"{last_file} and {len(earlier_files)} more" if earlier_files else last_file


class VersionListing(BaseModel):
    """The output of `versions list --json`. `versions` is in ascending order of number."""

    live: int | None = None
    staged: int | None = None
    can_promote: bool = False
    versions: list[VersionSummary] = []


def list_versions(export_directory: Path) -> VersionListing:
    """Return every numbered entry of `export_directory` with its state, readable or not."""
    registry = ModelRegistry(export_directory)
    states = {
        entry: _OLDER_STATE if entry.is_model else "not a model"
        for entry in list_numbered_entries(export_directory)
    }
    states |= dict.fromkeys(registry.list_rolled_back_versions(), "rolled back")
    states |= dict.fromkeys(registry.list_unstaged_versions(), "unstaged")
    if staged := registry.get_staged_version():
        states[staged] = "staged"

    live = None
    can_promote = False
    try:
        if live := registry.get_live_version():
            states[live] = "live"
        if staged:
            result = check_staged_baseline(staged, registry)
            can_promote = result.passed
            if not can_promote:
                logger.warning(f"Version {staged.number} cannot be promoted: {result.message}.")
    except UserError as error:
        logger.warning(f"A server that starts now can serve no version: {error}")
    return VersionListing(
        live=live.number if live else None,
        staged=staged.number if staged else None,
        can_promote=can_promote,
        versions=[
            _summarize_version(version, states[version])
            for version in sorted(states, key=lambda version: version.number)
        ],
    )


def _summarize_version(version: ModelVersion, state: str) -> VersionSummary:
    """Return the listing entry of `version`: fields of its card, or why that is unreadable."""
    if problem := _find_problem(version):
        return VersionSummary(
            version=version.number, state=state, path=version.path, problem=problem
        )
    card = version.card
    return VersionSummary(
        version=version.number,
        state=state,
        path=version.path,
        created=card.created,
        demo=card.demo,
        rows=sum(file.rows for file in card.files),
        files=[file.name for file in card.files],
        warm_started_from=card.warm_started_from,
        refreshed_from=card.refreshed_from,
        valid=card.valid,
        test=card.test,
        change=card.change,
    )


def _find_problem(version: ModelVersion) -> str | None:
    """Return why `version` is unreadable, or just its path if it is not a model."""
    if not version.is_model:
        return str(version.path)
    try:
        version.require_complete()
    except UserError as error:
        return str(error)
    return None
