"""Data lineage: a record of the rows that a version was trained on, and matching a log with it."""
