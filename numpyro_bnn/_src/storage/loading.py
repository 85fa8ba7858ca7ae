"""`load`, which reads the format that `docs/file-format.md` defines."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_bnn._src.distributions import Distribution, Draws, Gaussian
from numpyro_bnn._src.layout import Layout
from numpyro_bnn._src.model.base import EarlierPosterior, Start
from numpyro_bnn._src.model.call import Arguments
from numpyro_bnn._src.model.checks.training import with_training
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.sites import Inspection, inspect_arguments
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import check_tempering
from numpyro_bnn._src.posterior import Posterior
from numpyro_bnn._src.posterior.record import record_of
from numpyro_bnn._src.runtime.compiled import eagerly
from numpyro_bnn._src.storage import container, densities, distributions, sites, values
from numpyro_bnn._src.storage.arguments import decode_arguments, left_out
from numpyro_bnn._src.storage.container import Malformed, Node, require
from numpyro_bnn._src.storage.model import decode_model, require_same_frozen
from numpyro_bnn._src.storage.saving import check_path
from numpyro_bnn._src.storage.values import typed
from numpyro_bnn._src.types import Model, Position

# The errors from reading a document whose checksums are right but which does not follow the format.
_MISREAD = (Malformed, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def load(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    check_density: bool = True,
) -> Posterior:
    """Reads a posterior from a file that `save` wrote, in this or an earlier release.

    The loaded posterior gives the same predictions for the same key. Loading runs no code from the
    file, and imports nothing that the file names.

    Args:
        path: The path of the file.
        model: The model that was fitted. Leave it out for a ready-made model from `models`, which
            is stored in the file unless it uses code of your own.
        arguments: The arguments of the fit that the file lacks, by name: those that are callable,
            and any data that was left out. By default there are none.
        check_density: Whether to refuse a model that has the sites of the fit but a different
            density, as with another activation, prior or frozen weight. The default is True. Pass
            False if you intend the change.

    Returns:
        The `Posterior` that was saved.

    Raises:
        ValueError: The file is damaged, was not written by `save`, or has a newer format; or the
            model or the arguments are not those of the fit. The message names the cause.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> bnn.save(posterior, "line.safetensors")
        >>> loaded = bnn.load("line.safetensors", model)
        >>> np.array_equal(loaded.predict(key, x).mean, posterior.predict(key, x).mean)
        True
    """
    check_path(path)
    if model is not None and not callable(model):
        raise ValueError(f"`model` must be a NumPyro model function, got {type(model).__name__}.")
    if not isinstance(arguments, Mapping | None):
        raise ValueError("`arguments` must be a dict by name, such as `{'x': x, 'y': y}`.")
    try:
        document = container.read(path)
        with eagerly():
            posterior = _decode(document, model, arguments or {})
            if check_density:
                require_same_frozen(document.get("frozen", []), posterior.target.call)
            if check_density and document["check"] is not None:
                _require_same_density(document, posterior.target)
    except _MISREAD as error:
        cause = error if isinstance(error, Malformed) else f"reading it gave {error!r}"
        raise ValueError(
            f"{os.fspath(path)!r} is not a valid posterior: {cause}. If a later release wrote it, "
            "upgrade numpyro_bnn."
        ) from error
    return posterior


def _require_same_density(document: Node, target: Target) -> None:
    layout = sites.layout_of(document["sites"])
    absent = left_out(document["arguments"], target.call)
    if not (changed := densities.changed_sites(document["check"], target, layout, absent)):
        return
    is_wider = document["precision"] != jnp.result_type(float).name
    raise ModelError(
        f"The model computes something else than in the fit: the sites {changed} have other "
        "densities, as with another activation or prior. Pass the model that was fitted"
        f"{', and load it without x64, as it was fitted' * is_wider}. If you mean the change, pass "
        "`check_density=False`."
    )


def _decode(
    document: Node, given_model: Model | None, given_arguments: Mapping[str, Any]
) -> Posterior:
    require(document["precision"] in ("float32", "float64"), "its precision is unknown")
    if document["precision"] == "float64" and jnp.result_type(float) != np.float64:
        raise ValueError(
            "The posterior was fitted in float64, whose digits float32 would lose. Call "
            "`numpyro.enable_x64()` before `load`."
        )
    node, layout = document["posterior"], sites.layout_of(document["sites"])
    # First, so that no size reaches a model unless the file has as many numbers.
    distribution = distributions.decode(node["distribution"], layout)
    count = layout.size + sum(typed(x["value"], np.ndarray).size for x in node["params"])
    fitted_model = decode_model(document["model"], given_model, count)
    given, columns = decode_arguments(document["arguments"], fitted_model, given_arguments)
    given.enumerates = not sites.has_discrete_latents(document["sites"])
    inspection = _inspect(given)
    # Older files hold missing targets as latent values.
    inspection = replace(inspection, structure=inspection.structure.with_latents(layout.names))
    sites.require_same_sites(document["sites"], inspection.structure)
    target = Target(
        call=inspection.call,
        temperature=np.ones((), jnp.result_type(float)),
        tempers_prior=np.asarray(False),
        params={},
        start=Start(dict.fromkeys(inspection.structure.names("latent"), np.float32(0))),
        structure=inspection.structure,
        likelihood=(),
        batching=None,
        columns=tuple(columns.items()),
    )
    target = with_training(target) if node.get("training") else target
    blank = sites.blank_params(target) if inspection.structure.names("param") else {}
    return _Reader(target, layout, blank).posterior(node, distribution)


def _inspect(given: Arguments) -> Inspection:
    try:
        return inspect_arguments(given)
    except Exception as error:  # The model's own code may raise anything.
        raise ModelError(
            f"The model fails on the arguments of the fit. Pass the model that was fitted. {error}"
        ) from error


@dataclass(frozen=True)
class _Reader:
    """Reads a posterior and its members, which share a model and its data.

    Attributes:
        target: The model and data.
        layout: That of the file's vectors.
        blank: The pytrees of the ``param`` sites.
    """

    target: Target
    layout: Layout
    blank: Position
    _placed: dict[int, tuple[Any, jax.Array]] = field(default_factory=dict)

    def posterior(self, node: Node, distribution: Distribution) -> Posterior:
        """The posterior of a node, given its distribution in the file's layout."""
        members = [
            self.posterior(x, self._member(x["distribution"], distribution))
            for x in node["members"]
        ]
        require(members or node["kind"] != "ensemble", "its ensemble has no members")
        stats, details = (dict(values.decode(node[name])) for name in ("sample_stats", "details"))
        record = record_of(typed(node["method"], str), node["kind"], details)
        return Posterior(
            self._target(node),
            self._distribution(distribution),
            method=node["method"],
            kind=node["kind"],
            history=values.decode(node["history"]),
            sample_stats=stats,
            log_evidence=values.decode(node["log_evidence"]),
            details=details | record.reordered(self._reordered).details,
            members=tuple(members),
        )

    def _member(self, node: Node, whole: Any) -> Distribution:
        if node["type"] != "chains":
            return distributions.decode(node, self.layout)
        start, stop = typed(node["start"], int), typed(node["stop"], int)
        require(0 <= start < stop <= len(whole.values), "a member's chains are not there")
        return Draws(whole.values[start:stop])

    def _distribution(self, distribution: Distribution) -> Distribution:
        distribution = distributions.reordered(distribution, self.layout, self.target.layout)
        return distribution if isinstance(distribution, Draws) else self._on_device(distribution)

    def _on_device(self, tree: Any) -> Any:
        def put(array: Any) -> jax.Array:
            if id(array) not in self._placed:  # Once, if an ensemble and its members share it.
                self._placed[id(array)] = array, jax.device_put(values.in_memory(array))
            return self._placed[id(array)][1]

        return jax.tree.map(put, tree)

    def _reordered(self, vector: np.ndarray) -> np.ndarray:
        return vector[distributions.permutation(self.layout, self.target.layout)]

    def _target(self, node: Node) -> Target:
        target, dtype, earlier = self.target, self.target.temperature.dtype, None
        check_tempering(node["temperature"], node["temper"])
        if (prior := node["carried_prior"]) is not None:
            gaussian = self._distribution(distributions.decode(prior["gaussian"], self.layout))
            if not isinstance(gaussian, Gaussian):
                raise Malformed("its prior is not a Gaussian")
            earlier = EarlierPosterior(
                gaussian, np.asarray(values.number(prior["forgetting"]), dtype)
            )
        likelihood, frozen = values.names(node["likelihood"]), values.names(node["frozen_params"])
        observed = target.structure.names("observed", "factor")
        is_known = set(likelihood) <= set(observed) and set(frozen) <= set(self.blank)
        require(is_known, "it names a site that it does not list")
        params = sites.decode_params(node["params"], self.blank)
        return replace(
            target,
            temperature=np.asarray(node["temperature"], dtype),
            tempers_prior=np.asarray(node["temper"] == "posterior"),
            params={name: self._on_device(tree) for name, tree in params.items()},
            start=sites.decode_start(node["start"], target),
            likelihood=tuple(name for name in observed if name in likelihood),
            batching=sites.decode_batching(node["minibatches"], target),
            earlier=earlier,
            frozen=frozen,
        )
