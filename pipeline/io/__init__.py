"""Read sources into typed Arrow batches, spool those to disk, and write predictions."""
