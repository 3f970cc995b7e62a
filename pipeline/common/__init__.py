"""Utilities for every package: errors, logging, the filesystem, concurrency and statistics."""
