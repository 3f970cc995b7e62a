"""Training: input encoding, the train step, optimizers, early stopping and calibration."""
