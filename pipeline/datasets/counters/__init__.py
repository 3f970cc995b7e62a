"""Counters: statistics of the log itself, by id or pair of ids, which the export stores."""
