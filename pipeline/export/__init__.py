"""The SavedModel: its serving signatures, writer, loader and parity check."""
