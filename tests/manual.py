"""`python -m tests.manual` regenerates the key tables in docs/reference/configuration.md."""

import json

from pydantic_core import PydanticUndefined

from pipeline.config.sections import (
    CounterSettings,
    DataSettings,
    LabelSettings,
    ModelSettings,
    ScoreSettings,
    TableSettings,
    TrainingSettings,
    ValidationSettings,
)
from pipeline.config.user_config import FeatureConfig, UserConfig
from tests.logs import REPOSITORY_ROOT

CONFIGURATION_PAGE = REPOSITORY_ROOT / "docs/reference/configuration.md"
START_MARKER, END_MARKER = "<!-- settings -->\n", "<!-- end -->\n"
SECTIONS = {
    "Top level": UserConfig,
    "`[columns]`": FeatureConfig,
    "`[data]`": DataSettings,
    "`[labels]`": LabelSettings,
    "`[score]`": ScoreSettings,
    "`[tables.NAME]`": TableSettings,
    "`[counters.NAME]`": CounterSettings,
    "`[model]`": ModelSettings,
    "`[training]`": TrainingSettings,
    "`[validation]`": ValidationSettings,
}


def format_default(value):
    return "" if value in (None, [], PydanticUndefined) else f"`{json.dumps(value)}`"


def render_table(title, config_class):
    """Return a Markdown table of the fields of `config_class` that have a description."""
    rows = [
        f"| `{key}` | {format_default(field.default)} | {field.description} |"
        for key, field in config_class.model_fields.items()
        if field.description
    ]
    return "\n".join([f"| {title} | Default | Meaning |", "|---|---|---|", *rows, ""])


def render_settings_page():
    """Return the configuration page with the text between its markers regenerated."""
    prefix, _, remainder = CONFIGURATION_PAGE.read_text().partition(START_MARKER)
    suffix = remainder.partition(END_MARKER)[2]
    tables = "\n".join(render_table(*section) for section in SECTIONS.items())
    return prefix + START_MARKER + tables + END_MARKER + suffix


if __name__ == "__main__":
    CONFIGURATION_PAGE.write_text(render_settings_page())
