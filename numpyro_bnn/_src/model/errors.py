"""The error of a model that cannot be handled."""


class ModelError(ValueError):
    """The model has a site that cannot be handled, or that does not fit its data."""
