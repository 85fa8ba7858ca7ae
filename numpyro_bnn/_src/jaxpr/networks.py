"""Whether a traced program is a neural network."""

from jax.extend.core import Jaxpr, jaxprs_in_params

from numpyro_bnn._src.jaxpr.interpret import Scan
from numpyro_bnn._src.jaxpr.queries import PRODUCTS

_ACTIVATIONS = {"erf", "erfc", "expm1", "log1p", "logistic", "max", "select_n", "sin", "tanh"}
_FITTED, _MIXED, _HIDDEN = 1, 2, 3


def has_hidden_layer(jaxpr: Jaxpr) -> bool:
    """Whether weights multiply the activations of earlier weights. The inputs are the weights."""
    found = []

    def follow(jaxpr: Jaxpr, inputs: list[int], activations: set[str]) -> list[int]:
        depths = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for eqn in jaxpr.eqns:
            name, given = eqn.primitive.name, [depths.get(id(var), 0) for var in eqn.invars]
            depth = max(given, default=0)
            if name in PRODUCTS and depth == _HIDDEN and min(given):
                found.append(True)
            if name in PRODUCTS and depth == _FITTED:
                depth = _MIXED
            elif name in activations and depth == _MIXED:
                depth = _HIDDEN
            elif name == "cholesky" or (name == "name" and eqn.params["name"] == "covariance"):
                depth = min(depth, _FITTED)  # The kernel of a Gaussian process is no layer.
            results = [depth] * len(eqn.outvars)
            for inner in jaxprs_in_params(eqn.params):
                count = len(inner.invars)
                if name == "scan":  # A recurrent layer's activations are read in the next step.
                    # A `where` there more often skips a missing value of a linear filter.
                    (start, stop), smooth = Scan.of(eqn), activations - {"select_n"}
                    carried = map(max, given[start:stop], follow(inner, given, smooth))
                    follow(inner, [*given[:start], *carried, *given[stop:]], smooth)
                own = given if len(given) == count else [depth] * count
                outputs = follow(inner, own, activations)
                results = outputs if len(outputs) == len(results) else results
            depths |= zip(map(id, eqn.outvars), results, strict=True)
        return [depths.get(id(var), 0) for var in jaxpr.outvars]

    follow(jaxpr, [_FITTED] * len(jaxpr.invars), _ACTIVATIONS)
    return bool(found)
