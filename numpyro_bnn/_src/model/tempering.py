"""What a temperature applies to."""

from collections.abc import Iterable
from typing import Any

import jax

from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.sites import Structure
from numpyro_bnn._src.model.weighting.factors import warn_of_factors
from numpyro_bnn._src.options import check_choice, check_positive
from numpyro_bnn._src.types import Temper


def check_tempering(temperature: Any, temper: str) -> None:
    """Checks the two options that every tempered method takes."""
    check_positive("temperature", temperature)
    check_choice("temper", temper, ("likelihood", "posterior"))


def as_names(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    """One name or several, as a tuple."""
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(names)


def is_untempered(temperature: Any) -> bool:
    """Whether the temperature is known to be 1."""
    return not isinstance(temperature, jax.core.Tracer) and float(temperature) == 1


def likelihood_sites(
    structure: Structure, named: str | Iterable[str] | None, temperature: Any, temper: str
) -> tuple[str, ...]:
    """The sites that the user names, or else the observed sites."""
    valid, chosen = structure.names("observed", "factor"), as_names(named)
    for name in chosen or ():
        if name not in valid:
            raise ValueError(
                f"`likelihood` names {name!r}, which is neither an observed site nor a factor. "
                f"The valid names are {list(valid)}."
            )
    names = structure.names("observed") if chosen is None else [n for n in valid if n in chosen]
    if temper != "likelihood" or is_untempered(temperature):
        return tuple(names)
    if chosen is None:
        warn_of_factors(structure, names, "the temperature does not apply to it", stacklevel=6)
    if not names and valid:
        raise ValueError(
            "The temperature would change nothing: the model has no likelihood site, and a factor "
            f"counts as prior. Name the factors that hold data, as in `likelihood={list(valid)}`."
        )
    return tuple(names)


def refuse_tempered_processes(structure: Structure, temperature: Any, temper: Temper) -> None:
    """Refuses to temper a prior that goes on beyond its latent site."""
    sites = structure.processes("is_conditional")
    if sites and temper == "posterior" and not is_untempered(temperature):
        raise ModelError(
            f'`temper="posterior"` would widen the GP of site {sites[0].name!r} at its own inputs '
            "but not at new ones. Temper the likelihood, and multiply the kernel by T."
        )
