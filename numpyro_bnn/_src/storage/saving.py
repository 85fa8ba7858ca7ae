"""`save`, which writes the format that `docs/file-format.md` defines."""

import contextlib
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np

from numpyro_bnn._src.distributions import Distribution, Draws
from numpyro_bnn._src.model.derived.statistics import has_statistics
from numpyro_bnn._src.model.sites import inspect_call
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.model.tempering import as_names
from numpyro_bnn._src.posterior.posterior import Posterior, check_posterior
from numpyro_bnn._src.runtime.compiled import eagerly
from numpyro_bnn._src.runtime.sources import is_rows
from numpyro_bnn._src.storage import (
    arguments,
    container,
    densities,
    distributions,
    model,
    sites,
    values,
)
from numpyro_bnn._src.storage.container import Malformed, Node
from numpyro_bnn._src.storage.values import Unstorable


def save(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    data: bool | None = None,
    omit: str | Iterable[str] = (),
) -> None:
    """Writes a posterior to one safetensors file, which `load` opens in any later release.

    By default the file contains the training data. It never contains code, so it holds neither a
    model of your own nor an argument that is callable. Any other argument that the format cannot
    hold is left out with a warning. An existing file is replaced only once the new one is complete.

    Args:
        posterior: The fit to save, from any method.
        path: The path of the file. Its folder must exist.
        data: Whether to store the arrays among the model's arguments. By default they are stored,
            except those that stay on disk or are sharded across devices. Pass False to keep the
            training data out of the file. The posterior can then still predict on new inputs,
            unless it has an exact Gaussian process.
        omit: The names of arguments to leave out, which you give back to `load` in ``arguments``.
            By default there are none.

    Raises:
        ValueError: Something cannot be stored. The message names it, and no file is changed.

    Examples:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_bnn as bnn
        >>> def model(x, y=None):
        ...     slope = numpyro.sample("slope", dist.Normal(0, 1))
        ...     numpyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
        >>> key, x = jax.random.key(0), np.linspace(-1, 1, 20)
        >>> method = bnn.methods.laplace()
        >>> posterior = bnn.fit(model, key, x, 2 * x, method=method, progress_bar=False)
        >>> bnn.save(posterior, "line.safetensors", data=False)
        >>> loaded = bnn.load("line.safetensors", model)
        >>> round(float(loaded.predict(key, np.array([3.0])).mean[0]), 1)
        6.0
    """
    check_posterior(posterior, "posterior")
    check_path(path)
    if data is not None and not isinstance(data, bool):
        raise ValueError(f"`data` must be True, False or None, got {type(data).__name__}.")
    if not isinstance(omit, Iterable):
        raise ValueError(f"`omit` must list names of arguments, got {type(omit).__name__}.")
    target = posterior.target
    is_float64 = np.asarray(target.temperature).dtype == np.float64
    with jax.enable_x64(is_float64), eagerly():
        records, unstorable = arguments.encode_arguments(target, data, as_names(omit) or ())
        document: dict[str, Node] = {
            "written_by": _versions(),
            "precision": "float64" if is_float64 else "float32",
            "model": model.encode_model(target.call.model),
            "arguments": records,
            "sites": sites.encode(target.structure),
            **({"frozen": model.encode_frozen(target.call)} if target.call.frozen else {}),
            "posterior": _encode(posterior, None),
        }
        document["check"], obstacle = _check(posterior, arguments.left_out(records, target.call))
        container.write(path, document, model.least_version(document["model"]))
    # Only now, since a filter may make a warning an error.
    for name, content in unstorable.items():
        warnings.warn(
            f"The posterior is saved in {os.fspath(path)!r} without the argument `{name}`, which "
            f"holds {content}. Keep it, since `load` needs it in `arguments`. With "
            f"`omit=[{name!r}]` there is no warning.",
            stacklevel=2,
        )
    records_each = [member.record for member in posterior.members or [posterior]]
    has_own = any(not (record.is_point or record.is_linearized) for record in records_each)
    if has_own and has_statistics(target) and arguments.left_out(records, target.call):
        warnings.warn(
            f"The posterior is saved in {os.fspath(path)!r} without its training rows, from which "
            "each draw gets its own statistics for batch norm. Give them to `load` in `arguments`, "
            "or all the draws will share one set.",
            stacklevel=2,
        )
    if obstacle:
        warnings.warn(
            f"The posterior is saved in {os.fspath(path)!r}, but `load` will compare only a "
            f"model's sites with those of the fit, and not its density: {obstacle}.",
            stacklevel=2,
        )


def check_path(path: object) -> None:
    """Checks the argument of that name."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"`path` must be a string or a `Path`, got {type(path).__name__}.")


def _versions() -> dict[str, str]:
    found = {}
    for name in ("numpyro_bnn", "numpyro", "jax"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _encode(posterior: Posterior, distribution: Node) -> dict[str, Node]:
    """A posterior's node. A member passes the node of its ``distribution`` if that is shared."""
    target, earlier = posterior.target, None
    if target.earlier is not None:
        gaussian, forgetting = target.earlier
        earlier = {"gaussian": _distribution(gaussian, target), "forgetting": float(forgetting)}
    members, start = [], 0
    for member in posterior.members:
        _require_one_call(target, member.target)
        chains = _chains(posterior.distribution, member.distribution, start)
        members.append(_encode(member, chains))
        start = chains["stop"] if chains else start
    if posterior.record.is_ensemble and not members:
        raise ValueError('A posterior of the kind "ensemble" needs its `members`.')
    return {
        "method": str(posterior.method),
        "kind": posterior.kind,
        "distribution": distribution or _distribution(posterior.distribution, target),
        "params": sites.encode_params(target.params),
        "frozen_params": target.frozen,
        "temperature": float(target.temperature),
        "temper": target.temper,
        "likelihood": target.likelihood,
        "carried_prior": earlier,
        "minibatches": sites.encode_batching(target),
        **({"training": True} if target.training else {}),
        "start": sites.encode_start(target.start),
        "log_evidence": _value("log_evidence", posterior.log_evidence),
        "history": _value("history", posterior.history),
        "sample_stats": _entries("sample_stats", posterior.sample_stats),
        "details": _entries("details", posterior.details),
        "members": members,
    }


def _distribution(distribution: Distribution, target: Target) -> dict[str, Node]:
    try:
        node = distributions.encode(distribution)
        distributions.decode(node, target.layout)  # One that is made by hand may not come back.
    except (Unstorable, Malformed) as error:
        cause = f"it holds {error}" if isinstance(error, Unstorable) else error
        raise ValueError(
            f"A file has no form for the posterior's distribution: {cause}. Save its draws, as "
            "`dataclasses.replace(posterior, distribution=Draws(values))`."
        ) from None
    return node


def _value(name: str, value: object) -> Node:
    try:
        return values.encode(value)
    except Unstorable as error:
        raise ValueError(
            f"The posterior's `{name}` holds {error}, which a file cannot. Make it an array, or "
            "take it out with `dataclasses.replace`."
        ) from None


def _entries(name: str, entries: Mapping[Any, Any]) -> list[list[Node]]:
    return [[_value(f"{name}[{pair[0]!r}]", x) for x in pair] for pair in entries.items()]


def _chains(whole: Distribution, part: Distribution, start: int) -> dict[str, Node] | None:
    """The node of a member whose draws are its ensemble's from ``start`` on, if they are."""
    if type(whole) is not Draws or type(part) is not Draws:
        return None
    stop = start + len(part.values)
    is_view = part.values.__array_interface__ == whole.values[start:stop].__array_interface__
    return {"type": "chains", "start": start, "stop": stop} if is_view else None


def _require_one_call(target: Target, other: Target) -> None:
    first, second = target.call.arrays, other.call.arrays
    is_same = target.call.fingerprint == other.call.fingerprint and all(
        x is second[name] or is_rows(x) or np.array_equal(x, second[name], equal_nan=True)
        for name, x in first.items()
    )
    if not is_same:
        raise ValueError("The members differ in their model or data. Save each of `members`.")


def _check(posterior: Posterior, left_out: Collection[str]) -> tuple[dict[str, Node] | None, str]:
    """The node of the model's densities, or else what stands in its way."""
    target = posterior.target
    try:
        if inspect_call(target.call).call.fingerprint != target.call.fingerprint:
            return None, "the model has changed since the fit, through a variable that it reads"
        return densities.encode(target, posterior.distribution, left_out), ""
    except densities.Unreachable as error:
        return None, str(error)
    except Exception as error:  # The model's own code may raise anything, and the fit is at stake.
        return None, f"the model raised {error!r}"
