"""Inspect what schema inference logged."""

import logging


def list_warnings(caplog):
    """Return the messages of the warnings from `pipeline.schema_inference`, in order."""
    return [
        record.message
        for record in caplog.records
        if record.levelno == logging.WARNING and record.name.startswith("pipeline.schema_inference")
    ]
