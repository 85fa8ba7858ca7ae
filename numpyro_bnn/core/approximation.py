"""What a method that fits a distribution hands to the layers above it."""

from dataclasses import dataclass
from typing import Any

from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Kind
from numpyro_bnn.linalg import Distribution


@dataclass(frozen=True)
class Approximation:
    """The fields of a `Posterior`, which describes them."""

    target: Target
    distribution: Distribution
    method: str
    kind: Kind
    details: dict[str, Any]
    log_evidence: float | None = None
