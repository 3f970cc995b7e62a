"""The input pipeline: from parsed rows to shuffled batches of embedding lookups."""
