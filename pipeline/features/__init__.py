"""Feature transforms: graph ops from raw values to embedding indices and weights.

Shapes use B for the batch, F for the features that are transformed together, and R for the rows
of the embedding table.
"""
