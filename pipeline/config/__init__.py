"""The config, the resolved model spec, the serving schema and the model card. No TensorFlow."""
