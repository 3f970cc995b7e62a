"""Data, schema and model validation before a version is published."""
