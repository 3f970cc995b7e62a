"""Errors of the model registry that a job handles and the user never sees."""


class ConcurrentPublishError(Exception):
    """Another run published new weights during this warm start, which must restart from it."""
