"""The arguments and the result of the jobs that publish a version."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pipeline.common.checks import OVERRIDABLE_CHECKS, Check, CheckResult
from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.model_card import ModelCard, RowCounts
from pipeline.export.model_version import ModelVersion


@dataclass(frozen=True)
class RunOptions:
    """The flags of a run that are not part of the config. Each field has its flag's name."""

    export_dir: Path
    temp_dir: Path | None = None
    warm_start: bool = False
    force: bool = False
    keep_versions: int | None = None
    stage: bool = False
    accept: frozenset[Check] = frozenset()

    @property
    def accepted_checks(self) -> frozenset[Check]:
        """The checks whose failure does not reject the model."""
        return OVERRIDABLE_CHECKS if self.force else self.accept


def parse_accepted_checks(names: str | Iterable[str]) -> frozenset[Check]:
    """Return `RunOptions.accept` for the `names` that the user gave, or raise `ConfigError`."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in OVERRIDABLE_CHECKS:
            raise ConfigError(
                f"{quote_value(name)} is not a check that can be accepted. Choose from: "
                f"{', '.join(sorted(OVERRIDABLE_CHECKS))}.",
                setting="--accept",
            )
    return frozenset(map(Check, names))


@dataclass(frozen=True)
class Published:
    """The version that a run published.

    Attributes:
        version: Its number.
        path: Its SavedModel directory.
        card: Its metrics and settings. With several workers, only the chief has it.
        is_new: False if a warm start had no new rows or tables, and this is the live version.
        rows: The numbers of new, corrected and skipped rows, if the run read a log.
    """

    version: int
    path: Path
    card: ModelCard | None
    is_new: bool = True
    rows: RowCounts | None = None

    @property
    def results(self) -> list[CheckResult]:
        """The gate's results, as the version stores them. Empty without `card` or `is_new`."""
        return ModelVersion(self.path).read_check_results() if self.card and self.is_new else []

    def to_json(self, stage: bool) -> dict[str, object]:
        """Return the keys of `--json` that `train_export` and `refresh` share."""
        return {
            "version": self.version,
            "path": str(self.path),
            "is_new": self.is_new,
            "is_staged": stage and self.is_new,
            "checks": [result.to_json() for result in self.results],
        }
