"""The layers of DeepFM.

Each layer is given its weights: variables in training, and constants at inference. Shapes use the
axes B (batch), F (features), D (embedding dimension), H (hidden units), T (tasks) and R (rows of
the embedding table).
"""
