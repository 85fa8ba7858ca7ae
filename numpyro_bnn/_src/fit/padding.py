"""Fitting on padded rows, and giving back a posterior that knows nothing of them."""

from dataclasses import replace

from numpyro_bnn._src.algorithms.method import Algorithm, Method, takes_padding
from numpyro_bnn._src.model.derived.padded import LEAST_STEP, padding_of, unpadded
from numpyro_bnn._src.model.target import Reading, Target
from numpyro_bnn._src.posterior import Posterior

_LEAST_REAL = 0.75  # The share of real rows, below which a part of the rows would hold too few.


def with_padding(
    reading: Reading, method: Method | None, batch_size: int | None, splits_rows: bool
) -> tuple[Reading, int | None]:
    """The reading on padded rows if its model allows that, and the batch size that goes with it.

    Args:
        reading: The model on the user's rows.
        method: The one that the user has named.
        batch_size: The one that the user has asked for.
        splits_rows: Whether some rows will be held out.
    """
    target = reading.target
    if method is not None and not takes_padding(method):
        return reading, batch_size
    algorithm = method and method.run
    is_quick = isinstance(algorithm, Algorithm) and algorithm.is_quick
    is_quick = is_quick and not (batch_size or splits_rows)
    if (padding := padding_of(target, reading.inspection, LEAST_STEP * (1 + is_quick))) is None:
        return reading, batch_size
    padded = replace(target, call=padding.call, structure=padding.structure)
    size, count = target.num_observations, padded.num_observations
    has_batches = batch_size is not None and batch_size < size
    if (has_batches or splits_rows) and size < _LEAST_REAL * count:
        return reading, batch_size
    return reading._replace(target=padded), batch_size and (batch_size if has_batches else count)


def without_padding(target: Target, posterior: Posterior) -> Posterior:
    """The posterior of a padded fit, with the rows of the ``target`` that was padded."""
    if not posterior.target.call.padded:
        return posterior
    members = tuple(without_padding(target, member) for member in posterior.members)
    own = unpadded(posterior.target, target)
    return replace(posterior, target=own, members=members, record=posterior.record)
