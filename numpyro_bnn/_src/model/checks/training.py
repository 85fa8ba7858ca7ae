"""Whether a model's steps of training differ from its other runs, and which methods take that."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar

import jax

from numpyro_bnn._src.jaxpr import keys
from numpyro_bnn._src.jaxpr.queries import reached
from numpyro_bnn._src.model.base import BaseTarget, Training
from numpyro_bnn._src.model.density import terms_of
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.state.mode import Mode
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.options import fixed_key
from numpyro_bnn._src.runtime.fingerprint import fingerprint
from numpyro_bnn._src.types import Position

T = TypeVar("T", bound=BaseTarget)

#: The `Method.admits` of a method whose steps may be in training mode.
STOCHASTIC = ("noise", "batch_norm")
USE_STOCHASTIC = (
    "Use `fit` with `methods.ivon`, `sgld`, `sghmc`, `swag`, `map_estimate` or `laplace`, or with "
    "no method"
)


def _any_position(target: BaseTarget) -> Position:
    return target.with_initial_params(fixed_key()).params | target.init(fixed_key())


def _traced(target: BaseTarget, mode: Mode) -> tuple[str, bool, list[str]]:
    """A digest of the density's program, whether its key matters, and the statistics it sets."""
    updated: list[str] = []

    def program(rng_key: jax.Array, target: BaseTarget, position: Position) -> Any:
        trace = run(target.call, constraining(position), rng_key, mode=mode)
        for name in target.structure.statistics:
            if trace[name]["kwargs"]["of_batch"]() is not None:
                updated.append(name)
        return sum(term.total() for term in terms_of(trace, position).values())

    call = target.call.with_sources(lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype))
    target = replace(target, call=call, training=None, frozen=(), earlier=None)
    position = jax.eval_shape(_any_position, target)
    closed = jax.make_jaxpr(program)(fixed_key(), target, position)
    jaxpr = closed.jaxpr
    is_reached = id(jaxpr.outvars[0]) in reached(jaxpr, jaxpr.invars[:1])
    return fingerprint(closed), is_reached and mode.takes_keys and keys.draws(jaxpr), updated


def with_training(target: T, seen: Mode | None = None) -> T:
    """The target with its `Training`, unless an earlier run has ``seen`` that it needs none."""
    if seen and not (
        seen.is_asked or seen.takes_keys or seen.layers or target.structure.statistics
    ):
        return replace(target, training=None)
    digest, is_noisy, updated = _traced(target, mode := Mode(is_training=True))
    if not (mode.is_asked or is_noisy or updated):
        return replace(target, training=None)
    is_random = is_noisy and _traced(target, Mode())[1]
    required = [name for name, is_optional in mode.layers.items() if not is_optional]
    if updated:
        cause = f"{updated[0].rpartition('.')[0]!r} is a batch norm in training mode"
    elif mode.is_asked:
        cause = "The model calls `nn.is_training`"
    elif mode.layers:
        cause = f"{(required or list(mode.layers))[0]!r} draws random numbers in training"
    else:
        cause = "The model draws random numbers from `numpyro.prng_key()`, as dropout does"
    is_optional = not (updated or mode.is_asked or required or is_random) and bool(mode.layers)
    return replace(target, training=Training(digest, cause, bool(updated), is_random, is_optional))


def admitted(target: T, admits: Collection[str]) -> T:
    """The target for a method that ``admits`` so much. Refuses what the method cannot do."""
    training = target.training
    if training is None or ("batch_norm" if training.normalizes else "noise") in admits:
        return target
    if training.normalizes:
        raise ModelError(
            f"{training.cause}, so a row's output depends on its batch, and this method cannot "
            f"keep the statistics. {USE_STOCHASTIC}. Or switch the module to evaluation mode, or "
            "use a layer norm or group norm."
        )
    message = f"{training.cause}, so its density is random even when every latent site is fixed"
    if not training.is_optional:
        raise ModelError(
            f"{message}, which this method cannot take. {USE_STOCHASTIC}, or take the noise out "
            "of the model."
        )
    warnings.warn(
        f"{message}. This method cannot take that, and fits it with dropout off. "
        f"{USE_STOCHASTIC}, or switch the module to evaluation mode.",
        stacklevel=6,
    )
    return replace(target, training=None)
