"""Parse a feature index: entries such as `1-age-100`, which give a type, a name and a size."""

import re

from pipeline.common.errors import ConfigError, quote_value
from pipeline.config.limits import MAX_INDEX_SIZE
from pipeline.config.user_config import FeatureConfig

LABEL_NAME = "label"  # of a row's first field, which the index does not list


def parse_feature_index(text: str) -> dict[str, FeatureConfig]:
    """Return the features that `text` declares, in order. Commas or newlines separate entries."""
    features: dict[str, FeatureConfig] = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        match = re.fullmatch(r"([123])-(.+)-([0-9]{1,18})", entry)
        location = f"feature index, entry {quote_value(entry)}"
        if not match:
            raise _build_error(
                f"{location}: write type-name-size, such as 1-age-100. "
                "Type 1 is an index, 2 a number and 3 a list of indices."
            )
        type_code, name, size = match[1], match[2], int(match[3])
        if name in features or name == LABEL_NAME:
            raise _build_error(
                f"{location}: the name {quote_value(name)} is already in use; rename it"
            )
        if type_code == "2" and size != 1:
            raise _build_error(f"{location}: a number has size 1; give each number its own entry")
        if not 0 < size <= MAX_INDEX_SIZE:
            raise _build_error(f"{location}: the size must be from 1 to {MAX_INDEX_SIZE:,}")
        if type_code == "1":
            features[name] = FeatureConfig(kind="index", size=size)
        elif type_code == "2":
            features[name] = FeatureConfig(kind="numeric")
        else:
            features[name] = FeatureConfig(kind="multi", size=size, separator=",", bracketed=True)
    if not features:
        raise _build_error("the feature index is empty; write entries such as 1-age-100")
    return features


def _build_error(message: str) -> ConfigError:
    return ConfigError(message, setting="data.feature_index")
