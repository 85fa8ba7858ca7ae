"""Running a model with its enumerated sites drawn from their posterior."""

from collections.abc import Callable, Collection
from typing import Any

import jax

from numpyro_bnn._src.model.enumeration import elimination
from numpyro_bnn._src.model.enumeration.mixtures import KEY
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Message, Trace

Choose = Callable[[Message], Any]
_CLASSES = 2**21  # Which subkey the classes come from.


def with_classes(
    run: Callable[[Choose], Trace],
    choose: Choose,
    rng_key: jax.Array,
    known: Collection[str],
    fresh: Collection[str] = (),
) -> Trace:
    """``run(choose)``, in which each enumerated site is drawn given the data and latent values.

    Such a site's distribution is its posterior. A site that reads it has, for each entry, the
    mixture that is given all the other entries. A site that is drawn afresh keeps the drawn classes
    if its entries share them, so that its draws have their dependence.

    Args:
        run: Runs the model.
        choose: Gives the other sites their values.
        rng_key: Chooses the classes.
        known: The latent sites whose values are not drawn from their prior.
        fresh: The observed sites that ``choose`` draws afresh.
    """
    trace = run(choose)
    if (found := next((x[KEY] for x in trace.values() if KEY in x), None)) is None:
        return trace
    readers = [x.name for x in found.factors if not x.is_prior]
    ignored = [n for n in readers if n in fresh or not (trace[n]["is_observed"] or n in known)]
    found = found.ignoring(ignored)
    if ignored == readers:  # The run has drawn the classes from their prior, as it should.
        trace |= {name: dict(site) for name, site in found.sites.items()}
    else:
        drawn = found.draw(subkey(rng_key, _CLASSES))
        trace = run(lambda site: drawn[site["name"]] if site["name"] in drawn else choose(site))
    weights = elimination.given_the_others(found.factors)
    weights = {n: x for n, x in weights.items() if n not in ignored or found.is_local(n)}
    for name, fn in (found.mixtures(weights) | found.class_distributions()).items():
        trace[name]["fn"] = fn
    return trace
