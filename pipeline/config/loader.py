"""Read a `UserConfig` from a TOML file or a dict, and apply the flags' overrides."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.common.errors import ConfigError
from pipeline.config.user_config import UserConfig

DEFAULT_EXPORT_DIR = Path("models/deepfm")


def load_config(source: str | Path | Mapping[str, Any] | None, **overrides: Any) -> UserConfig:
    """Return the validated config.

    Args:
        source: The path of a TOML file, its parsed contents, or None for the defaults.
        overrides: Settings that take precedence over `source` unless they are None. `label` may
            be a list, whose first entry is the main label.
    """
    is_file = isinstance(source, str | Path)
    settings = _read_toml(Path(source)) if isinstance(source, str | Path) else source or {}
    if isinstance(labels := overrides.get("label"), list | tuple):
        other_labels: dict[str, Any] = {name: {} for name in labels[1:]}
        overrides |= {"label": labels[0] if labels else None, "labels": other_labels or None}
    settings = merge_settings(settings, overrides)
    config = UserConfig.from_settings(settings, str(source) if is_file else "config")
    return config.protect_list_columns()


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the non-null values of `overrides`, merging nested tables key by key."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            table = merged.get(key, {})
            merged[key] = merge_settings(table, value) if isinstance(table, Mapping) else table
        elif value is not None:
            merged[key] = value
    return merged


def _read_toml(path: Path) -> dict[str, Any]:
    """Parse the file at `path`, and resolve `tables.*.files` against its directory."""
    try:
        settings = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path}: cannot be read as TOML in UTF-8: {error}", path=path) from error
    with suppress(AttributeError, TypeError):  # Validation reports a value of the wrong type.
        for table in settings.get("tables", {}).values():
            files = table.get("files", [])
            table["files"] = [
                file if "://" in file else str(path.parent / Path(file).expanduser())
                for file in ([files] if isinstance(files, str) else files)
            ]
    return settings
