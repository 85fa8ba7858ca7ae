"""The fields of a posterior, for the code on which `Posterior`'s own methods are built."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, get_args

import jax
import numpy as np

from numpyro_bnn._src.distributions import (
    Distribution,
    Draws,
)
from numpyro_bnn._src.model.arguments.frames import Expected
from numpyro_bnn._src.model.call import positional_names
from numpyro_bnn._src.model.checks.changes import x64_was_switched
from numpyro_bnn._src.model.state.settings import in_current_precision
from numpyro_bnn._src.model.target import Target
from numpyro_bnn._src.options import as_key, check_choice, check_count
from numpyro_bnn._src.posterior.evaluation import chunks
from numpyro_bnn._src.posterior.record import Record, record_of, require_findable
from numpyro_bnn._src.types import Kind, Model

_EMPTY: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True, eq=False, repr=False, init=False)
class BasePosterior:
    """A `Posterior`, which describes the fields, without the methods that run its model."""

    target: Target
    distribution: Distribution
    _: KW_ONLY
    method: str
    kind: Kind
    history: np.ndarray | None
    sample_stats: Mapping[str, np.ndarray]
    log_evidence: float | None
    details: Mapping[str, Any]
    members: tuple[Self, ...]
    # Not a field, so `dataclasses.replace` makes it again from the fields, as `load` does.
    if TYPE_CHECKING:
        record: Record

    def __init__(
        self,
        target: Target,
        distribution: Distribution,
        *,
        method: str = "custom",
        kind: Kind = "other",
        history: np.ndarray | None = None,
        sample_stats: Mapping[str, np.ndarray] = _EMPTY,
        log_evidence: float | None = None,
        details: Mapping[str, Any] = _EMPTY,
        members: tuple[Self, ...] = (),
        record: Record | None = None,
    ) -> None:
        check_choice("kind", kind, get_args(Kind))
        if distribution.size != target.layout.size:
            raise ValueError(
                f"`distribution` is over {distribution.size} values, but the target has "
                f"{target.layout.size}. Flatten positions with `target.layout.ravel`."
            )
        if record is None:
            record = record_of(method, kind, details)
        else:
            require_findable(record, method)
            details = record.details
        vars(self).update(
            target=target,
            distribution=distribution,
            method=method,
            kind=record.kind,
            history=history,
            sample_stats=sample_stats or {},
            log_evidence=log_evidence,
            details=dict(details),
            members=members,
            record=record,
        )

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return self.target.call.model

    @property
    def default_num_samples(self) -> int:
        """How many draws `predict` averages by default."""
        return self._count_draws(is_random=False)

    def _count_draws(self, is_random: bool) -> int:
        """`default_num_samples`, for a prediction that may be random even at one position."""
        limit = 1000 if self.target.layout.size <= 20_000 else 100
        held, structure = self.distribution, self.target.structure
        if any(site.shape[0] > 500 for site in structure.processes("ties_rows")):
            limit = 100
        # A GP's values at new inputs are random even at one position.
        is_random |= bool(structure.processes("is_conditional"))
        return min(limit, held.num_samples) if isinstance(held, Draws) and not is_random else limit

    def _after_x64_switch(self) -> Self:
        """The posterior with a distribution in JAX's precision, if the fit had the other one."""
        if not x64_was_switched(self.target.call):
            return self
        held = self.distribution  # Draws may be large, and are converted as they are read.
        return replace(
            self,
            distribution=held if isinstance(held, Draws) else in_current_precision(held),
            members=tuple(
                replace(x._after_x64_switch(), target=in_current_precision(x.target))
                for x in self.members
            ),
        )

    def _expected_labels(
        self, site: str, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> Expected:
        """The columns and the index that observed values should have, to score this prediction."""
        inputs = dict(zip(positional_names(self.model, len(args)), args, strict=True))
        inputs |= kwargs or {}
        sites, columns = self.target.structure.by_name, dict(self.target.columns)
        fitted = sites.get(f"{site}_observed") or sites.get(site)
        source = fitted and fitted.source
        if source is None and fitted is not None and fitted.kind == "observed" and inputs:
            # The model works on its targets before it observes them, as `y[rows]` does.
            absent = [name for name in columns if inputs.get(name.partition("[")[0]) is None]
            is_sole = len(absent) == len(self.target.structure.names("observed")) == 1
            source = absent[0] if is_sole else None
        inputs.pop(source or "y", None)
        return Expected.of(columns.get(source or ""), inputs)

    def sample_unconstrained(self, rng_key: jax.Array, num_samples: int) -> Any:
        """Draws unconstrained latent values, without running the model.

        Args:
            rng_key: Chooses the draws.
            num_samples: The number of draws.

        Returns:
            An array with one draw to a row, in the order of ``target.layout``.
        """
        check_count("num_samples", num_samples)
        size, each = self.target.layout.size, self.target.temperature.dtype.itemsize
        what, remedy = f"{size:,} values", "draw them in parts, with a key for each"
        chunks.check_draws(num_samples, lambda count: count * size * each, what, remedy)
        return chunks.Positions.drawn(self.distribution, as_key(rng_key), int(num_samples))[:]
