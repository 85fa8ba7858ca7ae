"""Posteriors in files. `docs/saving.md` defines the format, which every later release must read."""

from numpyro_bnn.storage.loading import load
from numpyro_bnn.storage.saving import save

__all__ = ["load", "save"]
