"""Read files and data frames into Arrow batches of text. Start at `sources.py`."""
