"""`Predictor`: a posterior's predictions as a pure function."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.model.arguments import arrays, frames
from numpyro_bnn._src.model.base import Start
from numpyro_bnn._src.model.call import is_one_argument, positional_names
from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.model.checks.precision import warn_if_rounded
from numpyro_bnn._src.model.derived.padded import padding_of
from numpyro_bnn._src.model.derived.rescaled import original
from numpyro_bnn._src.model.encoding import EncodedModel
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target, retraced
from numpyro_bnn._src.options import check_count
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.inputs.binding import bind_inputs, choose_site, local_latents
from numpyro_bnn._src.posterior.inputs.cautions import warn_of_inputs, without_noise
from numpyro_bnn._src.posterior.members import shares
from numpyro_bnn._src.posterior.predictor.functions import Functions, functions_of
from numpyro_bnn._src.posterior.predictor.moments import Moments, moments_of
from numpyro_bnn._src.posterior.predictor.symbolic import has_symbolic_rows, row_by_row
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.runtime.sources import Absent

_NO_DATA = "A predictor holds no training rows. Give it the model's inputs."


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """The predictions of a posterior as a pure function. Get one from `Posterior.predictor`.

    It is a pytree of its draws, and holds no training data but what a GP is conditioned on. Pass
    it to a jitted function as an argument, and that function is compiled once for all the
    predictors of one model, even if their training data has grown by a few rows.

    Attributes:
        site: The name of the predicted site.
    """

    _target: Target
    _functions: tuple[Functions, ...]
    site: str = field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Predictor({self.site!r}, {self.num_samples:,} draws)"

    @property
    def num_samples(self) -> int:
        """The number of draws."""
        return sum(len(x.draws.stacked[0]) for x in self._functions)

    def __call__(
        self, *args: Any, model_kwargs: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Moments:
        """Predicts the site.

        Inputs that are not traced get the checks of `Posterior.predict`. For ``jax.export``, the
        number of rows may be symbolic.

        Args:
            *args: The model's arguments, with the rows first. Labels may be left out.
            model_kwargs: Its keyword arguments, as `Posterior.predict` takes them.
            **kwargs: The same, one by one.

        Returns:
            The mean and the spread of the prediction, and the mean under each draw.
        """
        kwargs = {**(model_kwargs or {}), **kwargs}
        if not args and not kwargs:
            raise ValueError(_NO_DATA)
        leaves, target = jax.tree.leaves((args, kwargs)), self._target
        if any(map(has_symbolic_rows, leaves)):
            return row_by_row(self, target, self.site, args, kwargs)
        model = original(target.call.model)
        if isinstance(model, EncodedModel) and (
            _is_concrete(leaves[0]) or model.is_features(leaves[0])
        ):
            return _traced(self, args, kwargs)  # It may be a matrix from `encode`.
        target = retraced(target)
        inputs = bind_inputs(target, args, kwargs, self.site)
        warn_of_inputs(target, inputs, args, kwargs)
        inputs = without_noise(target, inputs)
        call = replace(inputs.forward.call, given=None, frozen=target.call.frozen)
        forward = replace(inputs.forward, call=call, params={}, fitted=None, noise="shared")
        found = _moments(self._functions, forward, inputs.site.name, inputs.site.shape)
        if _is_concrete(found.mean) and np.isnan(found.get("probs", found.mean)).any():
            if inputs.doubtful:
                raise non_finite_error(*next(iter(inputs.doubtful.items())))
            frames.warn(
                f"The prediction of site {self.site!r} has NaN. `Posterior.predict` checks more, "
                "such as whether the inputs lie in a GP's domain, and may name the cause."
            )
        return found

    def encode(self, x: Any) -> Any:
        """Turns a table into the array of numbers that this predictor takes under ``jit``.

        Args:
            x: The model's first argument, in any form that `Posterior.predict` takes.

        Returns:
            Its columns in the order of the fit. If a ready-made model was built with text or dates,
            the columns are instead the features that ``model.inputs.features`` names. If a
            hand-written model takes a dict or a tuple of tables, each one becomes an array.
        """
        model = original(self._target.call.model)
        if isinstance(model, EncodedModel):
            return jnp.asarray(model.as_numbers(x), float)
        [name] = positional_names(model, 1)
        paths, tree = jax.tree.flatten_with_path(x, is_leaf=is_one_argument)
        given = {name + jax.tree_util.keystr(path): leaf for path, leaf in paths}
        matched = frames.matched(given, dict(self._target.columns))
        return jax.tree.unflatten(tree, [_as_numbers(*item) for item in matched.items()])


def _as_numbers(name: str, leaf: Any) -> jax.Array:
    array = arrays.to_array(leaf)
    if isinstance(array, np.ndarray) and array.dtype == np.float64:
        warn_if_rounded(name, array)
    return jnp.asarray(array)


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


@compiled
def _traced(predictor: Predictor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Moments:
    return predictor(*args, **kwargs)


@compiled
def _moments(
    functions: tuple[Functions, ...], forward: Forward, site: str, shape: tuple[int, ...]
) -> Moments:
    return moments_of([each.distributions(forward, site) for each in functions], shape)


def predictor_of(
    posterior: BasePosterior, rng_key: jax.Array, num_samples: int | None, site: str | None
) -> Predictor:
    """See `Posterior.predictor`."""
    check_count("num_samples", num_samples, optional=True)
    target, chosen = posterior.target, choose_site(posterior.target.structure, site)
    if local := [x for x in local_latents(target) if not target.structure.by_name[x].process]:
        raise ModelError(
            f"Site {local[0]!r} has a latent value for each training row, so a draw is no function "
            f"of the inputs. Use `predict` with `resample={local[0]!r}`."
        )
    if num_samples is None and target.structure.processes():
        num_samples = posterior._count_draws(is_random=True)
    parts = shares(posterior, rng_key, num_samples)
    functions = tuple(functions_of(part, chosen, len(parts)) for part in parts)
    return Predictor(_without_data(target), functions, chosen.name)


def _without_data(target: Target) -> Target:
    """All that reading new inputs takes, and nothing that changes with a few more rows."""
    padding = padding_of(target)
    call, structure = padding.unmasked if padding else (target.call, target.structure)
    sources = {site.source for site in structure.sites}
    size = max(map(len, call.data.values()), default=0)
    absent = {
        name: Absent(x.shape, x.dtype, _NO_DATA)
        for name, x in call.data.items()
        if name in call.arrays and (len(x) == size or name in sources)
    }
    call = replace(call, arrays=call.arrays | absent)
    unused: dict[str, Any] = {"start": Start({}), "batching": None, "earlier": None}
    return replace(target, call=call, structure=structure, **unused)
