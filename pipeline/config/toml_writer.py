"""Serialize a `ModelSpec` as TOML that `load_config` reads back unchanged."""

import tomli_w

from pipeline.config.model_spec import ModelSpec


def to_toml(spec: ModelSpec) -> str:
    """Return the settings of `spec` that differ from the defaults, with one line per feature."""
    settings = spec.model_dump(exclude_defaults=True, exclude_none=True)
    features = settings.pop("columns", {})
    lines = [tomli_w.dumps(settings)]
    if features:
        lines.append("[columns]")
    for name, feature in features.items():
        # tomli_w cannot write an inline table on request, so it formats only the keys and values.
        quoted_name = tomli_w.dumps({name: 0}).removesuffix(" = 0\n")
        pairs = (tomli_w.dumps({key: value}).strip() for key, value in feature.items())
        lines.append(f"{quoted_name} = {{ {', '.join(pairs)} }}")
    return "\n".join(lines).strip() + "\n"
