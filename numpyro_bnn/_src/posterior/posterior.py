"""`Posterior`: the result of every method."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, SVI
from numpyro.infer.svi import SVIRunResult

from numpyro_bnn._src.distributions import (
    Dense,
    Diagonal,
    Factorized,
    Gaussian,
    LowRank,
    Mixture,
)
from numpyro_bnn._src.model.checks.data import non_finite_error
from numpyro_bnn._src.model.derived.rescaled import factors
from numpyro_bnn._src.model.target import Target, retraced
from numpyro_bnn._src.options import as_key, check_count
from numpyro_bnn._src.posterior import from_numpyro
from numpyro_bnn._src.posterior.base import BasePosterior
from numpyro_bnn._src.posterior.evaluation import streaming
from numpyro_bnn._src.posterior.evaluation.forward import Forward
from numpyro_bnn._src.posterior.evaluation.mapping import FEWER_ROWS
from numpyro_bnn._src.posterior.forecasts import forecast
from numpyro_bnn._src.posterior.inputs.binding import bind_inputs, draws_sites, local_latents
from numpyro_bnn._src.posterior.inputs.cautions import warn_of_inputs, without_noise
from numpyro_bnn._src.posterior.inputs.padding import padded_distributions
from numpyro_bnn._src.posterior.logits import probit_prediction
from numpyro_bnn._src.posterior.masks import SiteMask
from numpyro_bnn._src.posterior.members import (
    as_member,
    distributions,
    sample_sites,
    shares,
    split_count,
)
from numpyro_bnn._src.posterior.prediction import Prediction
from numpyro_bnn._src.posterior.predictor.predictor import Predictor, predictor_of
from numpyro_bnn._src.posterior.processes import explain_gaps, needs_joint_draws
from numpyro_bnn._src.posterior.thinning import thinned_fields
from numpyro_bnn._src.runtime.compiled import compiled
from numpyro_bnn._src.types import Position, PyTree, Temper

_FORMS = {Dense: "dense", Diagonal: "diagonal", LowRank: "low-rank"}


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Posterior(BasePosterior):
    """A fitted model, as `fit` returns it. It predicts, gives draws, and can be saved.

    Attributes:
        target: The model with its data, temperature and fitted ``param`` sites.
        distribution: `Draws`, a `Gaussian`, a `linalg.Mixture` or a `linalg.Factorized`, over the
            unconstrained latent values in the order of ``target.layout``.
        method: The name of the method that made it, by default "custom".
        kind: The family of that method: "mcmc", "variational", "laplace", "point", "swag",
            "ensemble" or the default, "other". Without a ``record`` it decides what `diagnose`
            checks. A "laplace" posterior predicts with the linearised model.
        history: The loss at each step of an optimiser, or a sampler's energy by chain and draw.
        sample_stats: A sampler's statistics, by chain and draw.
        log_evidence: An estimate of the log normaliser of the target, if the method gives one.
        details: The fields of ``record`` that are set, by name.
        members: For an ensemble, the posterior of each member.
        record: What the method knows about its fit, and how the fit is checked and updated. By
            default it is made from ``method``, ``kind`` and ``details``.
    """

    def __repr__(self) -> str:
        held = self.distribution
        if self.record.is_ensemble:
            form = "an equal mixture"
        elif isinstance(held, Gaussian):
            form = f"{_FORMS.get(type(held.structure), 'block')} Gaussian"
        elif isinstance(held, Mixture):
            form = f"{len(held.components)} Gaussians"
        elif isinstance(held, Factorized):
            form = "a factor for each site"
        elif self.record.is_point:
            form = "one point"
        else:
            form = "{} x {:,} draws".format(*held.values.shape[:2])
        tuning = f", T={self.temperature:g} on the {self.temper}" if self.temperature != 1 else ""
        learned, scales = self.record.learned or (), self.prior_scales.values()
        if "temperature" in learned:
            tuning = f", learned T={self.temperature:g} on the {self.temper}"
        if scales:
            ends = " to ".join(dict.fromkeys(f"{end(scales):.2g}" for end in (min, max)))
            tuning = f", {'learned ' * ('prior_scale' in learned)}prior scale x {ends}{tuning}"
        form += f", merged from {self.record.merged}" if self.record.merged else ""
        done, size = self.record.interrupted, self.target.layout.size
        end = "" if done is None else f", interrupted at {min(done, 0.99):.0%}"
        end += "" if self.record.stopped is None else f", stopped at step {self.record.stopped:,}"
        return f"Posterior({self.method}, {form}, {size:,} latent values{tuning}{end})"

    @property
    def temperature(self) -> float:
        """T."""
        return float(str(np.asarray(self.target.temperature)))  # 0.2 in float32 reads as 0.2.

    @property
    def prior_scales(self) -> dict[str, float]:
        """The factor on the model's own prior scale, for each site that has one."""
        return factors(self.model)

    @property
    def temper(self) -> Temper:
        """Whether T applies to the likelihood or to the posterior."""
        return self.target.temper

    @property
    def params(self) -> dict[str, Any]:
        """The fitted values of the model's ``param`` sites, as `Predictive` takes them."""
        if self.record.is_ensemble and self.target.params:
            raise ValueError("Each member has its own `param` sites: see `posterior.members`.")
        return _constrained_params(self.target) if self.target.params else {}

    def sample(
        self, rng_key: jax.Array, num_samples: int, *, sites: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Constrained draws by site name, draws first: what `Predictive` takes.

        The latent and deterministic sites are there, and so is each ``param`` site that is one
        array, repeated. Pass `params` to `Predictive` for a ``param`` that is a pytree. They are
        JAX arrays, or NumPy arrays if they hold more than four million numbers.

        Args:
            rng_key: Chooses the draws.
            num_samples: The number of draws.
            sites: The only sites to return, by default all. `Predictive` draws a latent site that
                is left out from its prior.

        Returns:
            A dict from the name of each site to its draws.
        """
        return sample_sites(refreshed(self), rng_key, num_samples, sites)

    def predict(
        self,
        rng_key: jax.Array,
        *args: Any,
        num_samples: int | None = None,
        site: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        linearize: bool | None = None,
        probit: bool = False,
        joint: bool | None = None,
        extend: str | Iterable[str] = (),
        resample: str | Iterable[str] = (),
    ) -> Prediction:
        """The Bayesian model average on new inputs.

        It goes through draws and rows in chunks. The result holds the site's parameters for each
        draw and row. If those of classes or of a normal site would take over a gigabyte, it holds
        one draw, and runs the model again for each summary. Any other is refused if it would not
        fit in memory.

        Args:
            rng_key: Chooses the posterior draws.
            *args: The model's arguments. Labels may be left out, and are ignored if they are not.
                With no arguments the training data is used.
            num_samples: The number of posterior draws; by default `default_num_samples`.
                An ensemble rounds it up to give each member as many.
            site: The observed or deterministic site to predict, if there is not just one. An
                enumerated site gives the probabilities of its classes, given any labels passed.
            model_kwargs: The model's keyword arguments.
            linearize: Whether to linearise the model around the mean. By default only a Laplace
                posterior does, since its Gaussian is the posterior of that linear model.
                A deterministic site is linearised only in a network's layers, so it keeps its
                range.
            probit: For classes and Gaussians: whether to average over the linearised logits by the
                probit approximation and not by draws.
            joint: Whether a GP draws whole functions, at a cost that is cubic in the rows. By
                default it does only if an entry of the site reads several of its rows.
            extend: The plates or latent sites that have grown at their end, by default none. Their
                fitted entries keep their draws, and the rest come from the prior, given each draw.
            resample: The latent sites, or plates of them, that are drawn wholly afresh from the
                prior, given each draw of the others. By default there are none.

        Returns:
            The predictive distribution of the site, with its mean, intervals and class
            probabilities.

        Examples:
            >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_bnn as bnn
            >>> def model(x, y=None):
            ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
            ...     with numpyro.plate("data", len(x)):
            ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
            >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
            >>> options = {"method": bnn.methods.laplace(), "progress_bar": False}
            >>> prediction = bnn.fit(model, key, x, 2 * x, **options).predict(key, np.array([0.5]))
            >>> round(float(prediction.mean[0]), 1), round(float(prediction.std[0]), 1)
            (1.0, 0.1)
        """
        if probit and linearize is False:
            raise ValueError("`probit` needs the linearised model: leave `linearize` unset.")
        self = refreshed(self)
        target = self.target
        inputs = bind_inputs(target, args, model_kwargs, site, extend, resample)
        warn_of_inputs(target, inputs, args, model_kwargs)
        inputs = without_noise(target, inputs)
        if draws_sites(target, inputs):
            if probit:
                raise ValueError("`probit` misses the variance of new draws. Leave it unset.")
            num_samples = self._count_draws(True) if num_samples is None else num_samples
        chosen, (members, each) = inputs.site, split_count(self, num_samples)

        def checked(is_joint: bool | None) -> Forward:
            forward = replace(inputs.forward, noise="joint" if is_joint else "shared")
            if not probit:
                mapped = as_member(forward, members[0], linearize).each_distribution((chosen.name,))
                is_whole = chosen.family not in streaming.FAMILIES
                mapped.check(
                    *((each * len(members), FEWER_ROWS, len(members)) if is_whole else (1,))
                )
            return forward

        forward, parts = checked(joint), shares(self, rng_key, num_samples)
        stacked = (
            None if joint or probit else padded_distributions(parts, forward, chosen, linearize)
        )
        if stacked is None and joint is None and needs_joint_draws(inputs, parts[0]):
            forward = checked(True)
        if probit and self.target.structure.processes("is_conditional"):
            raise ValueError("`probit` misses the variance of a GP at new inputs. Leave it unset.")
        if probit:
            prediction: Prediction = probit_prediction(self, inputs, parts, num_samples)
        else:
            if stacked is None:
                stacked = distributions(parts, forward, chosen, linearize)
            prediction = Prediction(stacked, chosen, self.model)
        if inputs.doubtful and not prediction._is_finite:
            raise non_finite_error(*next(iter(inputs.doubtful.items())))
        if self.target.structure.processes() and not prediction._is_finite:
            raise explain_gaps(parts, forward)
        prediction._mask = SiteMask.of(inputs.forward, chosen, target.structure)
        if prediction._encoder is not None and prediction._encoder.is_censored:
            prediction._lacks_events = "event" not in inputs.forward.call.data
        prediction._expected = self._expected_labels(chosen.name, args, model_kwargs)
        return prediction

    def predictor(
        self, rng_key: jax.Array, num_samples: int | None = None, site: str | None = None
    ) -> Predictor:
        """The Bayesian model average as a pure function, for ``jit``, ``grad`` and ``jax.export``.

        The draws are made now, and each is a fixed function of the inputs. That holds for a
        Gaussian process too, whose draws are whole functions.

        Args:
            rng_key: Chooses the posterior draws. They are those of `predict` under the same key.
            num_samples: The number of draws, by default `default_num_samples`. With a GP it is by
                default 1,000, or 100 for a large one.
            site: The observed or deterministic site to predict, if there is not just one.

        Returns:
            A pytree that takes the model's arguments, and gives JAX arrays.

        Examples:
            >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
            >>> import numpyro_bnn as bnn
            >>> def model(x, y=None):
            ...     slope = numpyro.sample("slope", dist.Normal(0, 10))
            ...     with numpyro.plate("data", len(x)):
            ...         numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
            >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
            >>> options = {"method": bnn.methods.laplace(), "progress_bar": False}
            >>> predictor = bnn.fit(model, key, x, 2 * x, **options).predictor(key)
            >>> round(float(jax.grad(lambda x: predictor(x[None]).mean[0])(0.5)), 1)
            2.0

        References:
            Wilson, Borovitskiy, Terenin, Mostowsky and Deisenroth, `Pathwise Conditioning of
            Gaussian Processes <https://arxiv.org/abs/2011.04026>`__, 2021.
        """
        return predictor_of(refreshed(self), rng_key, num_samples, site)

    def thin(
        self,
        rng_key: jax.Array,
        *args: Any,
        num_samples: int | None = None,
        site: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
    ) -> "Posterior":
        """Keeps the few draws that together predict most nearly as all of them do.

        The result predicts faster and makes a smaller file. Its draws are chosen and not random, so
        run `diagnose` and `to_arviz` on the posterior that they came from.

        Args:
            rng_key: Chooses the draws and the rows that are compared.
            *args: The model's arguments for rows like those to be predicted, without labels. By
                default the training rows are used.
            num_samples: The number of draws to keep. By default it is the first of 16, 32, 64 and
                so on whose predictions are within 0.002 nats of those of all the draws, with 95% of
                their epistemic spread, on rows that had no part in the choice.
            site: The observed or deterministic site that matters, if there is not just one.
            model_kwargs: The model's keyword arguments.

        Returns:
            A posterior that holds `Draws`.

        References:
            Chen, Welling and Smola, "Super-Samples from Kernel Herding", 2010.
        """
        check_count("num_samples", num_samples, optional=True)
        self = refreshed(self)
        return Posterior(**thinned_fields(self, rng_key, args, model_kwargs, site, num_samples))

    def forecast(
        self,
        rng_key: jax.Array,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        num_samples: int | None = None,
        site: str | None = None,
    ) -> Prediction:
        """Predicts the steps of a series that lie past its observed values.

        Call the model so that it runs over the history and then the future. The values that it is
        given are kept as history, and if it is given none, those of the fit are. Each latent site
        that has grown is extended, as by ``extend`` of `predict`.

        Args:
            rng_key: Chooses the posterior draws and the paths.
            *args: The model's arguments, for the history and the future together.
            model_kwargs: The model's keyword arguments.
            num_samples: The number of paths that the prediction averages; by default 1,000, or 100
                for a large model.
            site: The site to forecast, if not the one observed site that has grown. It may be a
                latent state, or a site that the model has only on these arguments.

        Returns:
            The predictive distribution of each new step. Its ``sample`` draws whole paths.

        Examples:
            >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
            >>> from numpyro.contrib.control_flow import scan
            >>> import numpyro_bnn as bnn
            >>> def model(y, future=0):
            ...     rate = numpyro.sample("rate", dist.Normal(0, 1))
            ...     def step(last, _):
            ...         return numpyro.sample("y", dist.Normal(rate * last, 0.01)), None
            ...     with numpyro.handlers.condition(data={"y": y[1:]}):
            ...         scan(step, y[0], None, length=len(y) - 1 + future)
            >>> key, y = jax.random.key(0), np.array([32.0, 16.0, 8.0])
            >>> posterior = bnn.fit(model, key, y, method=bnn.methods.laplace(), progress_bar=False)
            >>> posterior.forecast(key, y, model_kwargs={"future": 3}).mean.round(1).tolist()
            [4.0, 2.0, 1.0]
        """
        check_count("num_samples", num_samples, optional=True)
        return forecast(refreshed(self), rng_key, args, model_kwargs, site, num_samples)

    @classmethod
    def from_mcmc(
        cls,
        mcmc: MCMC,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        likelihood: str | Iterable[str] | None = None,
    ) -> "Posterior":
        """Wraps a NumPyro ``MCMC`` that has run.

        Args:
            mcmc: The ``MCMC``, with any kernel that was built from a model.
            *args: The arguments it ran on. This library's kernels remember theirs.
            model_kwargs: The keyword arguments it ran on.
            likelihood: For one of NumPyro's kernels, the likelihood sites if not the observed ones.

        Returns:
            A posterior that holds the chains.
        """
        return cls(**from_numpyro.read_mcmc(mcmc, args, model_kwargs, likelihood))

    @classmethod
    def from_svi(
        cls,
        svi: SVI,
        result: SVIRunResult | Mapping[str, PyTree],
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
            likelihood: For one of NumPyro's guides, the likelihood sites if not the observed ones.
            num_samples: How many draws stand for one of NumPyro's guides; by default 1,000.
            rng_key: The key of those draws; by default a fixed one.

        Returns:
            A posterior that holds the guide's distribution, or draws from one of NumPyro's guides.
        """
        check_count("num_samples", num_samples)
        rng_key = jax.random.key(0) if rng_key is None else as_key(rng_key)
        return cls(
            **from_numpyro.read_svi(
                svi, result, args, model_kwargs, likelihood, num_samples, rng_key
            )
        )


def check_posterior(posterior: Any, name: str) -> None:
    """Checks an argument that must be a posterior."""
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"`{name}` must be a `Posterior`, got {type(posterior).__name__}. Wrap a NumPyro fit "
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
    if fixed := posterior.distribution.fixed:
        raise ValueError(f"`{name}` gives the sites {list(fixed)} no variance. Fit all the sites.")
    if exact := posterior.target.structure.processes("is_integrated"):
        raise ValueError(
            f"The GP {exact[0].name!r} ties all the rows together, so its Gaussian does not sum up "
            "the data. Fit all the rows at once, or use `gp.sparse`."
        )
    if local := local_latents(posterior.target):
        raise ValueError(
            f"Site {local[0]!r} has a latent value for each row, which other rows do not share."
        )
    return posterior.distribution


def center_of(posterior: Any, name: str) -> Position:
    """The latent and ``param`` sites at the middle of an argument that must lie in one basin."""
    check_posterior(posterior, name)
    if not posterior.record.is_point and not isinstance(posterior.distribution, Gaussian):
        raise ValueError(
            f"`{name}` must be a point estimate or hold a Gaussian, since the mean of "
            f"{posterior!r} may lie between modes. Of an ensemble, take one of the `members`."
        )
    target, mean = posterior.target, np.asarray(posterior.distribution.mean)
    return jax.device_get(target.params) | target.layout.unravel(mean)


def refreshed(posterior: Posterior) -> Posterior:
    """The posterior with a `retraced` target: call this before the model is traced again."""
    if (target := retraced(posterior.target)) is posterior.target:
        return posterior
    return replace(posterior._after_x64_switch(), target=target)


@compiled
def _constrained_params(target: Target) -> dict[str, Any]:
    values = target.constrain(target.init(jax.random.key(0)))
    return {name: values[name] for name in target.params}


def with_record(posterior: Posterior, **changes: Any) -> Posterior:
    """The posterior with other values in some fields of its record."""
    return replace(posterior, record=replace(posterior.record, **changes))
