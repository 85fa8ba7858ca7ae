"""`Posterior`: the result of every method."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import jax
import numpy as np

from numpyro_bnn.core.compiled import compiled
from numpyro_bnn.core.data_checks import non_finite_error
from numpyro_bnn.core.options import as_key, check_choice, check_count, check_memory
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Kind, Model, Temper
from numpyro_bnn.linalg import Distribution, Draws, Factorized, Gaussian, Mixture
from numpyro_bnn.posterior import stock
from numpyro_bnn.posterior.forward import on_training_data
from numpyro_bnn.posterior.inputs import bind_inputs, local_latents
from numpyro_bnn.posterior.prediction import Prediction


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted model.

    Attributes:
        target: The model with its data, temperature and fitted ``param`` sites.
        distribution: `Draws`, a `Gaussian`, a `Mixture` or a `Factorized`, over the unconstrained
            latent values.
        method: The name of the method that made it.
        kind: What sort of method that is, which decides what `diagnose` checks. A "laplace"
            posterior predicts with the linearised model.
        history: The loss at each step of an optimiser, or a sampler's energy by chain and draw.
        sample_stats: A sampler's statistics, by chain and draw.
        log_evidence: An estimate of the log normaliser of the target, if the method gives one.
        details: What else the method recorded for `diagnose`.
    """

    target: Target
    distribution: Distribution
    _: KW_ONLY
    method: str = "custom"
    kind: Kind = "other"
    history: np.ndarray | None = None
    sample_stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    log_evidence: float | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, Kind.__args__)  # type: ignore[attr-defined]
        size = self.distribution.size
        if size != self.target.layout.size:
            raise ValueError(
                f"`distribution` is over {size} values, but the target has "
                f"{self.target.layout.size}. Flatten positions with `target.layout.ravel`."
            )

    def __repr__(self) -> str:
        held = self.distribution
        if isinstance(held, Gaussian):
            form = f"{type(held.structure).__name__.lower()} Gaussian"
        elif isinstance(held, Mixture):
            form = f"{len(held.components)} Gaussians"
        elif isinstance(held, Factorized):
            form = "a factor for each site"
        elif self.kind == "point":
            form = "one point"
        else:
            form = "{} x {:,} draws".format(*held.values.shape[:2])
        heat = f", T={self.temperature:g} on the {self.temper}" if self.temperature != 1 else ""
        form += f", merged from {self.details['merged']}" if "merged" in self.details else ""
        return f"Posterior({self.method}, {form}, {self.target.layout.size:,} latent values{heat})"

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return self.target.call.unpack()[0]

    @property
    def temperature(self) -> float:
        """T."""
        return float(str(np.asarray(self.target.temperature)))  # 0.2 in float32 reads as 0.2.

    @property
    def temper(self) -> Temper:
        """Whether T applies to the likelihood or to the posterior."""
        return self.target.temper

    @property
    def params(self) -> dict[str, Any]:
        """The fitted values of the model's ``param`` sites, as `Predictive` takes them."""
        return _constrained_params(self.target) if self.target.params else {}

    @property
    def default_num_samples(self) -> int:
        """How many draws `predict` averages by default."""
        limit = 1000 if self.target.layout.size <= 20_000 else 100
        held = self.distribution
        return min(limit, len(held.pooled)) if isinstance(held, Draws) else limit

    def sample_unconstrained(self, rng_key: jax.Array, num_samples: int) -> Any:
        """Flat unconstrained draws, one to a row, in the order of ``target.layout``."""
        check_count("num_samples", num_samples)
        size = self.target.layout.size
        what = f"{num_samples:,} draws of {size:,} values"
        check_memory(4.0 * num_samples * size, what, "Lower `num_samples`.")
        return self.distribution.sample(as_key(rng_key), num_samples)

    def sample(self, rng_key: jax.Array, num_samples: int) -> dict[str, jax.Array]:
        """Constrained draws by site name, draws first: what `Predictive` takes.

        The latent and deterministic sites are there, and so is each ``param`` site that is one
        array, repeated. Pass `params` to `Predictive` for a ``param`` that is a pytree.
        """
        vectors = self.sample_unconstrained(rng_key, num_samples)
        arrays = [name for name, x in self.target.params.items() if hasattr(x, "shape")]
        names = self.target.structure.names("latent", "deterministic")
        return on_training_data(refreshed(self).target).values(
            vectors, as_key(rng_key), (*names, *arrays)
        )

    def predict(
        self,
        rng_key: jax.Array,
        *args: Any,
        num_samples: int | None = None,
        site: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        linearize: bool | None = None,
    ) -> Prediction:
        """The Bayesian model average on new inputs.

        Args:
            rng_key: Chooses the posterior draws.
            *args: The model's arguments. Labels may be left out, and are ignored if they are not.
                With no arguments the training data is used.
            num_samples: The number of posterior draws; by default `default_num_samples`.
            site: The observed or deterministic site to predict, if there is not just one.
            model_kwargs: The model's keyword arguments.
            linearize: Whether to linearise the model around the mean. By default only a Laplace
                posterior does, since its Gaussian is the posterior of that linear model.
        """
        draw_key, forward_key = jax.random.split(as_key(rng_key))
        center = linearization_center(self, linearize)
        inputs = bind_inputs(refreshed(self).target, args, model_kwargs, site, center)
        chosen = inputs.site
        count = self.default_num_samples if num_samples is None else num_samples
        vectors = self.sample_unconstrained(draw_key, count)
        stacked = inputs.forward.distributions(vectors, forward_key, (chosen.name,))[chosen.name]
        if inputs.doubtful and not all(np.isfinite(x).all() for x in jax.tree.leaves(stacked)):
            raise non_finite_error(*next(iter(inputs.doubtful.items())))
        return Prediction(stacked, chosen, self.model)

    @classmethod
    def from_mcmc(
        cls,
        mcmc: Any,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        likelihood: str | Iterable[str] | None = None,
    ) -> "Posterior":
        """Wraps a NumPyro ``MCMC`` that has run.

        Args:
            mcmc: The ``MCMC``, with any kernel that was built from a model.
            *args: The arguments it ran on. This library's kernels remember theirs.
            model_kwargs: The keyword arguments it ran on.
            likelihood: For a stock kernel, the likelihood sites if not the observed ones.
        """
        return cls(**stock.read_mcmc(mcmc, args, model_kwargs, likelihood))

    @classmethod
    def from_svi(
        cls,
        svi: Any,
        result: Any,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        likelihood: str | Iterable[str] | None = None,
        num_samples: int = 1000,
        rng_key: jax.Array | None = None,
    ) -> "Posterior":
        """Wraps the result of a NumPyro ``SVI``.

        Args:
            svi: The ``SVI``.
            result: What ``svi.run`` returned, or the dict of fitted params.
            *args: The arguments it ran on. This library's guides remember theirs.
            model_kwargs: The keyword arguments it ran on.
            likelihood: For a stock guide, the likelihood sites if not the observed ones.
            num_samples: How many draws stand for a stock guide.
            rng_key: The key of those draws; by default a fixed one.
        """
        check_count("num_samples", num_samples)
        rng_key = jax.random.key(0) if rng_key is None else as_key(rng_key)
        return cls(
            **stock.read_svi(svi, result, args, model_kwargs, likelihood, num_samples, rng_key)
        )


def check_posterior(posterior: Any, name: str) -> None:
    """Checks an argument that must be a posterior."""
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"`{name}` must be a `Posterior`, got {type(posterior).__name__}. Wrap a stock result "
            "with `Posterior.from_mcmc` or `Posterior.from_svi`."
        )


def gaussian_of(posterior: Any, name: str) -> Gaussian:
    """The Gaussian of an argument that must be a posterior with one, over global sites alone."""
    check_posterior(posterior, name)
    if not isinstance(posterior.distribution, Gaussian):
        raise ValueError(
            f"`{name}` must hold a Gaussian, as those of `ivon`, `von` and `laplace` do; got "
            f"{posterior!r}."
        )
    if local := local_latents(posterior.target):
        raise ValueError(
            f"Site {local[0]!r} has a latent value for each row, which other rows do not share."
        )
    return posterior.distribution


def refreshed(posterior: Posterior) -> Posterior:
    """The posterior with `Target.refreshed`: call this before the model is traced again."""
    return replace(posterior, target=posterior.target.refreshed())


def linearization_center(posterior: Posterior, linearize: bool | None = None) -> Any:
    """The flat position around which predictions are linearised, or None if they are not."""
    if not (posterior.kind == "laplace" if linearize is None else linearize):
        return None
    return posterior.distribution.mean


@compiled
def _constrained_params(target: Target) -> dict[str, Any]:
    values = target.constrain(target.init(jax.random.key(0)))
    return {name: values[name] for name in target.params}
