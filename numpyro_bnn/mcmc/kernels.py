"""The kernels."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from numpyro_bnn.core.options import check_count
from numpyro_bnn.core.target import Target
from numpyro_bnn.core.types import Model, Temper
from numpyro_bnn.mcmc.base import TargetKernel
from numpyro_bnn.mcmc.hamiltonian import Hamiltonian
from numpyro_bnn.mcmc.langevin import Langevin, default_steps_per_sample
from numpyro_bnn.mcmc.sampler import Sampler


class _HamiltonianKernel(TargetKernel):
    _settings: Hamiltonian

    def _build_sampler(self, target: Target) -> Sampler:
        return self._settings

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", *Hamiltonian.stats

    def get_diagnostics_str(self, state: Any) -> str:
        size, accepted = state.adapt_state.step_size, state.mean_accept_prob
        return f"{state.num_steps} steps of size {size:.2e}. acc. prob={accepted:.2f}"


class TemperedNUTS(_HamiltonianKernel):
    """NumPyro's NUTS on a tempered posterior. It sees all the data, even if a plate subsamples.

    Args:
        model: A NumPyro model.
        step_size: Fixes the step size and a unit mass. By default warm-up adapts both.
        target_accept_prob: What warm-up aims for.
        dense_mass: Whether the mass matrix is dense. By default it is for up to 32 values, if
            warm-up is long enough to estimate it.
        max_tree_depth: A transition takes at most 2 to this power of gradients.
        temperature: T.
        temper: "likelihood" targets p(D|w)^(1/T) p(w); "posterior" (p(D|w) p(w))^(1/T).
        likelihood: The likelihood sites, if not the observed ones.
    """

    method = "nuts"

    def __init__(
        self,
        model: Model,
        *,
        step_size: float | None = None,
        target_accept_prob: float = 0.8,
        dense_mass: bool | None = None,
        max_tree_depth: int = 10,
        temperature: Any = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__(model, temperature, temper, likelihood, full_batch=True)
        self._settings = Hamiltonian(
            "NUTS", step_size, target_accept_prob, dense_mass, max_tree_depth
        )


class TemperedHMC(_HamiltonianKernel):
    """NumPyro's HMC on a tempered posterior, with a random length for each trajectory.

    Args:
        model: A NumPyro model.
        trajectory_length: The mean length, in the mass matrix's units. A trajectory takes at most
            1,024 steps.

    The other arguments are those of `TemperedNUTS`.
    """

    method = "hmc"

    def __init__(
        self,
        model: Model,
        *,
        step_size: float | None = None,
        target_accept_prob: float = 0.8,
        dense_mass: bool | None = None,
        trajectory_length: float = math.pi,
        temperature: Any = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__(model, temperature, temper, likelihood, full_batch=True)
        self._settings = Hamiltonian(
            "HMC", step_size, target_accept_prob, dense_mass, trajectory_length=trajectory_length
        )


class SGLD(TargetKernel):
    """Stochastic-gradient Langevin dynamics that finds its own preconditioner and step size.

    Args:
        model: A NumPyro model.
        batch_size: Rows in a minibatch. By default what the model's own plates ask for, or all.
        steps_per_sample: Gradient steps in one of ``MCMC``'s iterations: by default 100 for up to
            1,000 latent values, and 20 for more.
        step_size: Fixes e in ``z <- z - e M grad U + noise``. It is still halved if the chain
            blows up.
        precondition: Whether to tune M. If not, it is the identity.
        max_excess_variance: The fraction by which minibatch noise may inflate the variance. A
            larger one gives larger steps.
        warm_start: Whether warm-up begins with Adam.
        temperature: T.
        temper: "likelihood" targets p(D|w)^(1/T) p(w); "posterior" (p(D|w) p(w))^(1/T).
        likelihood: The likelihood sites, if not the observed ones.
    """

    method = "sgld"

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        steps_per_sample: int | None = None,
        step_size: float | None = None,
        precondition: bool = True,
        max_excess_variance: float = 0.1,
        warm_start: bool = True,
        temperature: Any = 1.0,
        temper: Temper = "likelihood",
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        check_count("batch_size", batch_size, optional=True)
        check_count("steps_per_sample", steps_per_sample, optional=True)
        super().__init__(model, temperature, temper, likelihood, batch_size=batch_size)
        self._steps_per_sample = steps_per_sample
        self._settings = Langevin(1, step_size, precondition, max_excess_variance, warm_start)

    def _build_sampler(self, target: Target) -> Sampler:
        count = self._steps_per_sample or default_steps_per_sample(target)
        return replace(self._settings, steps_per_sample=count)

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", *Langevin.stats

    def get_diagnostics_str(self, state: Any) -> str:
        return f"steps of size {state.step_size:.2e}. energy={state.minibatch_energy:.4g}"
