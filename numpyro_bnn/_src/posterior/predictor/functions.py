"""A posterior's draws as fixed functions, which hold all that they need of the training rows."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_bnn._src.jaxpr.maps import Stack, map_hoisted, map_to_stack
from numpyro_bnn._src.jaxpr.queries import depends_on
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.call import Call
from numpyro_bnn._src.model.processes.messages import FunctionKeys, Processes
from numpyro_bnn._src.model.sites import Site
from numpyro_bnn._src.model.tracing import constraining, run
from numpyro_bnn._src.posterior.evaluation import chunks
from numpyro_bnn._src.posterior.evaluation.forward import Forward, Learned, with_shared_classes
from numpyro_bnn._src.posterior.inputs.binding import given_call
from numpyro_bnn._src.posterior.members import MemberDraws
from numpyro_bnn._src.runtime import backend
from numpyro_bnn._src.runtime.compiled import compiled_for_one_run
from numpyro_bnn._src.runtime.noise import subkey
from numpyro_bnn._src.types import Position

_PATHS = 2**21 + 2  # Which subkey the functions of GPs come from.
_NO_SITES = Layout((), ())


class _Draw(NamedTuple):
    """One draw. Its ``vector`` is empty unless the model is linearised around ``center``."""

    params: Position
    center: jax.Array | None
    vector: jax.Array
    words: jax.Array
    known: Learned


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Functions:
    """The draws of one posterior, or of one member of an ensemble."""

    draws: Stack
    layout: Layout = field(metadata={"static": True})

    def distributions(self, forward: Forward, site: str) -> dist.Distribution:
        """The site's distribution under each draw, for the inputs that ``forward`` has."""

        def one(entries: list[Any]) -> dist.Distribution:
            params, center, vector, words, known = self.draws.one(entries)
            own = replace(forward, params=params, center=center, layout=self.layout, known=known)
            key = jax.random.wrap_key_data(words, impl="threefry2x32")
            return own.distribution(vector, key, site)

        return map_hoisted(one, self.draws.stacked, backend.draws_at_once())


def functions_of(share: MemberDraws, site: Site, num_shares: int) -> Functions:
    """Those of one share of a posterior's draws, which has ``num_shares`` such."""
    target, count = share.posterior.target, share.num_samples
    forward = Forward(given_call(target), target.params, None, target.layout)  # type: ignore[arg-type]
    forward = with_shared_classes(forward, target)
    if target.structure.processes():
        forward, vectors, rng_key = share.lazily(forward)
    else:
        forward, vectors, rng_key = share.for_sites(forward, [site])
    kinds = tuple(x.process.is_conditional for x in target.structure.processes() if x.process)
    is_point = share.posterior.record.is_point
    drawn = partial(
        _drawn, forward, rng_key=rng_key, is_conditional=kinds, is_point=is_point, count=count
    )
    shape = 1 if is_point else count, forward.layout.size
    like = jax.eval_shape(lambda x: drawn(x), jax.ShapeDtypeStruct(shape, target.temperature.dtype))
    each, shared = (
        sum(x.size * x.dtype.itemsize for x in xs) for xs in (like.stacked, like.shared)
    )
    what, remedy = "the model as functions", "use `predict`, which takes some at a time"
    total, shared = num_shares * count, num_shares * shared
    chunks.check_draws(total, lambda n: shared + n * each / count, what, remedy, num_shares)
    draws = drawn(vectors[: shape[0]])
    return Functions(draws, _NO_SITES if forward.center is None else forward.layout)


@compiled_for_one_run
def _drawn(
    forward: Forward,
    vectors: jax.Array,
    rng_key: jax.Array,
    is_conditional: tuple[bool, ...],
    is_point: bool,
    count: int,
) -> Stack:
    """``is_conditional`` has that trait of each GP. A point has one vector for all its draws."""
    center, has_processes = forward.center, bool(is_conditional)
    shares_kernels = is_point or not (
        has_processes
        and depends_on(lambda x: [s.kernel for s in _states(forward, x)[1]], vectors[0])
    )

    def functions(vector: jax.Array, keys: FunctionKeys) -> dict[str, list[Any]]:
        (names, states), changes = _states(forward, vector), [None] * len(is_conditional)
        if center is not None and any(is_conditional):
            linear = jax.jvp(lambda x: _states(forward, x)[1], (center,), (vector - center,))
            for i in np.flatnonzero(is_conditional).tolist():
                states[i], changes[i] = linear[0][i], linear[1][i]
        found: dict[str, list[Any]] = {name: [] for name in names}
        for i, name in enumerate(names):
            shared = None if keys.shared is None else subkey(keys.shared, i)
            own = FunctionKeys(subkey(keys.own, i), shared, keys.sign)
            found[name].append(states[i].as_function(own, changes[i]))
        return found

    def one(entries: tuple[Any, jax.Array, jax.Array]) -> _Draw:
        vector, key, number = entries
        vector = vectors[0] if is_point else vector
        known = forward.learned(vector, key)
        if has_processes:
            # The second half of a point's draws mirrors the first, so that their mean is exact.
            half = -(-count // 2) if is_point else count
            own, sign = subkey(subkey(rng_key, _PATHS), number % half), 1 - 2 * (number // half)
            shared = subkey(rng_key, _PATHS + 1) if shares_kernels else None
            known = known._replace(processes=functions(vector, FunctionKeys(own, shared, sign)))
        words = jax.random.key_data(key)
        if center is not None:
            return _Draw(forward.params, center, vector, words, known)
        return _Draw(
            forward.params | forward.layout.unravel(vector), None, jnp.zeros(0), words, known
        )

    keys = chunks.each_key(rng_key, count)
    return map_to_stack(one, (None if is_point else vectors, keys, jnp.arange(count)))


def _states(forward: Forward, vector: jax.Array) -> tuple[list[str], list[Any]]:
    """The name of each GP, and what it leaves behind on the training rows."""
    handler, call = Processes(), forward.call
    assert isinstance(call, Call)
    run(call, constraining(forward.params | forward.layout.unravel(vector)), processes=handler)
    return [x.name for x in handler.records], [x.state for x in handler.records]
