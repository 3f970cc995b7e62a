"""The base class of every config section: immutable, and validated on every change."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pipeline.common.errors import ConfigError


def define_setting[Value](default: Value, description: str, **constraints: Any) -> Value:
    """Return a pydantic field. The manual's configuration reference prints `description`."""
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    """A group of settings that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, settings: Any) -> Any:
        for key in settings if isinstance(settings, Mapping) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0)[0]
                raise ValueError(f"unknown key '{key}'; did you mean '{nearest}'?")
        return settings

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], source: str = "config") -> Self:
        """Validate `settings`. A `ConfigError` names `source` and the first invalid key."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = ".".join(map(str, first_error["loc"]))
            reason = first_error["msg"].removeprefix("Value error, ")
            message = ": ".join(filter(None, (source, key, reason)))
            raise ConfigError(message, setting=key or None) from error

    def get_explicit_settings(self) -> dict[str, Any]:
        """Return the settings that were assigned, as opposed to left at their defaults."""
        return {key: value for key, value in self if key in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.from_settings(self.get_explicit_settings() | changes)
