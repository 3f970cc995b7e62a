"""The model size at which this pipeline and the peers are timed.

The peers import this module, so it has no dependencies.
"""

EMBEDDING_DIM = 16
HIDDEN_UNITS = (256, 128, 64)
BATCH_SIZE = 4096
EPOCHS = 2
BUCKET_FACTOR = 10  # hash buckets per distinct value
