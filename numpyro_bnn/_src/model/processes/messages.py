"""The messages between Gaussian process sites and inference.

A GP's sample site has the hint ``infer={"process": kind}``. Before that site the GP calls `enter`,
whose answer says what it left behind on the training data, if the model now runs on other inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.primitives import Messenger, apply_stack

from numpyro_bnn._src.model.processes.kinds import Kind as Kind
from numpyro_bnn._src.types import PyTree

#: What a GP's latent site leaves open is "fixed" at a node; or drawn, as one number that is
#: "shared" by the rows, or "independent" for each, or with its true "joint" distribution.
Noise = Literal["fixed", "shared", "independent", "joint"]

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Check:
    """A number that a GP computes about itself. Above ``limit``, or NaN, it is a problem.

    Attributes:
        message: The problem, with a place for the number.
        is_fatal: Whether the GP's values are then NaN.
    """

    value: Any
    code: str = field(metadata=_STATIC)
    limit: float = field(metadata=_STATIC)
    message: str = field(metadata=_STATIC)
    advice: str = field(metadata=_STATIC)
    is_fatal: bool = field(default=False, metadata=_STATIC)


class Record(NamedTuple):
    """What a GP leaves behind.

    Attributes:
        state: What it needs in order to predict, with its ``kernel`` and the ``inputs`` that its
            whitened values belong to. Its ``as_function(keys)`` is a state that predicts one draw.
        covariance: Computes its prior covariance on the inputs of this run.
    """

    name: str
    state: Any
    covariance: Callable[[], jax.Array]
    checks: tuple[Check, ...]


class FunctionKeys(NamedTuple):
    """The randomness of one draw of a GP as a whole function.

    Attributes:
        own: The draw's own key.
        shared: A key that all the draws have, if they also have one kernel.
        sign: Multiplies the draw's departure from the mean.
    """

    own: jax.Array
    shared: jax.Array | None
    sign: Any


class Context:
    """What one GP may ask of inference. This one stands in where none of ours is running.

    Attributes:
        given: The GP's state on the training data, or None if these are the training data.
        is_joint: Whether rows must be drawn with their correlations.
    """

    given: Any = None
    is_joint = False

    def __init__(self, name: str) -> None:
        self.name = name

    def noise(self, shape: tuple[int, ...]) -> jax.Array:
        """Standard normal values for what the latent sites leave open, rows first."""
        fn = dist.Normal().expand(shape).to_event(len(shape) - 1)
        value = numpyro.sample(f"{self.name}.residual", fn)
        if jnp.shape(value) != shape:
            raise ValueError(
                f"Site '{self.name}.residual' has a value of shape {jnp.shape(value)}, but the GP "
                f"needs {shape}. Leave it out of the samples to predict other rows."
            )
        return value

    def record(self, state: PyTree, covariance: Callable[[], jax.Array], *checks: Check) -> None:
        """Leaves a `Record`."""


class _Attended(Context):
    def __init__(self, name: str, handler: "Processes") -> None:
        super().__init__(name)
        self._handler, self.is_joint = handler, handler.noise == "joint"
        turn = sum(record.name == name for record in handler.records)
        states = handler.given.get(name, [])
        if handler.given and turn >= len(states):
            raise ValueError(
                f"On these arguments the model has a GP {name!r} that was not fitted. Call the "
                "model as it was called in the fit."
            )
        self.given = states[turn] if handler.given else None

    def noise(self, shape: tuple[int, ...]) -> jax.Array:
        handler = self._handler
        if handler.noise in ("joint", "independent"):
            return jax.random.normal(numpyro.prng_key(), shape)
        if handler.noise == "shared":  # No row then depends on which others are there.
            return jnp.broadcast_to(jax.random.normal(numpyro.prng_key(), shape[1:]), shape)
        if handler.node is None:
            return jnp.zeros(shape)
        own, handler.node = jnp.split(handler.node, [shape[1] if shape[1:] else 1])
        signs = 1 if handler.bit is None else 1 - 2 * (jnp.arange(shape[0]) >> handler.bit & 1)
        return (jnp.broadcast_to(own, shape).T * signs).T

    def record(self, state: PyTree, covariance: Callable[[], jax.Array], *checks: Check) -> None:
        self._handler.records.append(Record(self.name, state, covariance, checks))


class Processes(Messenger):
    """Answers the GPs of one run of a model.

    Args:
        noise: How their residuals are set.
        node: One value for each output of each GP that has residuals. By default zeros.
        bit: Turns the node's sign in the rows whose number has this bit.

    Attributes:
        given: The `states` of the run on the training data.
        earlier: The records of that run, if it was part of this one.
        records: Those of this run.
    """

    def __init__(self, noise: Noise = "fixed", node: Any = None, bit: Any = None) -> None:
        super().__init__(None)
        self.noise, self.node, self.bit = noise, node, bit
        self.given: dict[str, list[Any]] = {}
        self.earlier: list[Record] = []
        self.records: list[Record] = []

    @property
    def states(self) -> dict[str, list[Any]]:
        """What the GPs of each name have left behind, in their order."""
        return {x.name: [y.state for y in self.records if y.name == x.name] for x in self.records}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "process":
            msg["value"] = _Attended(msg["args"][0], self)


def enter(name: str) -> Context:
    """Announces a GP. The message has no name, so that no trace keeps it."""
    message = {"type": "process", "fn": Context, "args": (name,), "kwargs": {}, "value": None}
    return apply_stack(message)["value"]
