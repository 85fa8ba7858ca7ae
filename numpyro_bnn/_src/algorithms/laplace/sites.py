"""Which sites a Laplace approximation varies, which the evidence sets, and which stay fixed."""

from fnmatch import fnmatchcase

from numpyro_bnn._src.curvature import kronecker
from numpyro_bnn._src.curvature.mode import FEW_HYPERPARAMETERS
from numpyro_bnn._src.model.dependence import dependents, prior_scale_sites
from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.target import Target


def chosen_sites(
    target: Target, patterns: tuple[str, ...] | None, last_layer: bool
) -> tuple[str, ...] | None:
    """The sites that the options ``sites`` and ``last_layer`` select, or None for all."""
    if patterns is None and not last_layer:
        return None
    names, chosen = target.layout.names, set()
    for pattern in patterns or ():
        found = [
            n
            for n in names
            if n == pattern or n.startswith(f"{pattern}.") or fnmatchcase(n, pattern)
        ]
        if not found:
            raise ValueError(f"`sites` has {pattern!r}, which matches none of {list(names)}.")
        chosen.update(found)
    if last_layer:
        found = [n for layer in kronecker.layers_of(target) if layer.is_last for n in layer.sites]
        if not found:
            raise ModelError(
                f"No dense or convolutional layer was found. Name some of {list(names)} in `sites`."
            )
        chosen.update(found)
    if not chosen:
        raise ValueError(f"`sites` is empty. Name some of {list(names)}.")
    return tuple(name for name in names if name in chosen)


def split_sites(
    target: Target, chosen: tuple[str, ...] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The sites that the evidence sets, and the latent sites that stay at their mode."""
    names = _evidence_sites(target)
    if chosen is None:
        return names, ()
    if not set(chosen) - set(names):
        raise ValueError(f"`sites` names only the scales {list(chosen)}. Name some weights too.")
    varied, below = {*chosen, *target.structure.names("observed", "factor")}, dependents(target)
    names = tuple(name for name in names if name not in below or varied & set(below[name]))
    return names, tuple(name for name in target.layout.names if name not in names + chosen)


def _evidence_sites(target: Target) -> tuple[str, ...]:
    """Prior scales and, if that leaves a site to integrate out, every other positive site."""
    parents = prior_scale_sites(target)
    processes = target.structure.processes()
    is_integrated = processes and processes == target.structure.processes("is_integrated")
    if is_integrated and target.layout.size <= FEW_HYPERPARAMETERS:
        return parents  # The function is integrated out already, so the rest has a sound mode.
    sites = [target.structure.by_name[n] for n in target.structure.names("latent", "param")]
    both = tuple(s.name for s in sites if s.support == "positive" or s.name in parents)
    return both if set(target.layout.names) - set(both) else parents
