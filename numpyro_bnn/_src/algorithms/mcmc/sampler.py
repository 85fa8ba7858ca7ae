"""What a sampler is: pure functions of a target, which `fit` and the kernels both drive."""

from typing import Protocol, TypeVar

import jax

from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.types import Position


class ChainState(Protocol):
    """The fields that the state of every sampler has."""

    @property
    def i(self) -> jax.Array:
        """The number of transitions so far."""

    @property
    def z(self) -> Position:
        """The position of the chain."""


State = TypeVar("State", bound=ChainState)


class Sampler(Protocol[State]):
    """The definition of a Markov chain, which `sampler_method` turns into a method for `fit`.

    Write a sampler as a frozen dataclass whose fields are its options, so that equal samplers share
    their compiled code. It need not inherit from this class. Its two methods run under ``jax.jit``,
    with matrix products in full precision, and handle a single chain.

    The chain's state is a named tuple of arrays. It must have the field ``z``, which is the
    position, and the field ``i``, which starts at zero and which ``step`` increases by one. It also
    holds whatever else the chain needs, such as its random key and its step size.
    """

    @property
    def stats(self) -> tuple[str, ...]:
        """The names of the state's scalar fields that are kept in ``Posterior.sample_stats``."""

    def init(self, target: Target, rng_key: jax.Array, z: Position, num_warmup: int) -> State:
        """Makes the first state of a chain.

        Args:
            target: The model with its data.
            rng_key: The chain's own key.
            z: The starting position, which holds the unconstrained values by site.
            num_warmup: How many transitions will be warm-up.

        Returns:
            The state.
        """

    def step(self, target: Target, state: State, i: jax.Array, num_warmup: int) -> State:
        """Makes one transition.

        Args:
            target: The model with its data.
            state: The current state.
            i: The value of ``state.i``. It stays a scalar when chains are vectorised, so a
                ``jax.lax.cond`` that depends on it runs only one branch.
            num_warmup: The sampler may tune itself while ``i`` is below this.

        Returns:
            The next state, with the same shapes and dtypes.
        """


@compiled_for_one_run
def init_chains(
    sampler: Sampler[State], target: Target, rng_key: jax.Array, z: Position, num_warmup: int
) -> State:
    """The state of one chain, or of one for each of a vector of keys."""

    def init(rng_key: jax.Array, z: Position) -> State:
        return sampler.init(target, rng_key, z, num_warmup)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(init)(rng_key, z) if rng_key.ndim else init(rng_key, z)


def step_chains(sampler: Sampler[State], target: Target, state: State, num_warmup: int) -> State:
    """One transition of one chain, or of a batch of them."""
    # By default a GPU rounds the factors to 11 bits, which makes a narrow energy a staircase.
    with jax.default_matmul_precision("highest"):
        if state.i.ndim:
            return jax.vmap(lambda one: sampler.step(target, one, state.i[0], num_warmup))(state)
        return sampler.step(target, state, state.i, num_warmup)
