"""Guides for NumPyro's ``SVI``. Each builds the optimiser and the loss that it needs."""

from numpyro_bnn.vi.auto_ivon import AutoIVON
from numpyro_bnn.vi.auto_laplace import AutoLaplace

__all__ = ["AutoIVON", "AutoLaplace"]
