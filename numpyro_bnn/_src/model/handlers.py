"""Effect handlers that work under any NumPyro inference."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

from jax.typing import ArrayLike
from numpyro.handlers import scale
from numpyro.primitives import Messenger

from numpyro_bnn._src.model.tempering import as_names, check_tempering, is_untempered
from numpyro_bnn._src.model.tracing import is_factor
from numpyro_bnn._src.types import Message, Model, Temper

# NumPyro adds the Jacobian of site "x" as a factor "_x_log_det", which `scope` then prefixes.
_JACOBIAN = re.compile(r"_.+_log_det$")


class temper(Messenger):
    """Raises a model's likelihood, or its whole density, to the power 1/T.

    It works under any of NumPyro's own inference, as in ``MCMC(NUTS(temper(model, 0.5)), ...)``.
    The Jacobians that NumPyro adds for constrained sites are left as they are.

    Args:
        fn: A NumPyro model.
        temperature: T, by default 1. It may be traced.
        temper: The default, "likelihood", gives p(D|w)^(1/T) p(w), and "posterior" gives
            (p(D|w) p(w))^(1/T).
        likelihood: The likelihood sites. By default these are the observed sites, and a ``factor``
            is part of the prior.

    References:
        Wenzel et al. (2020), "How Good is the Bayes Posterior in Deep Neural Networks Really?",
        on temperatures below 1.
    """

    def __init__(
        self,
        fn: Model | None = None,
        temperature: ArrayLike = 1.0,
        temper: Temper = "likelihood",
        *,
        likelihood: str | Iterable[str] | None = None,
    ) -> None:
        check_tempering(temperature, temper)
        super().__init__(fn)
        self.temperature, self.temper, self.likelihood = temperature, temper, as_names(likelihood)
        self._seen: list[str] = []
        self._observed: dict[str, set[str]] = {}  # The plates around each site.
        self._factors: dict[str, set[str]] = {}

    def __enter__(self) -> None:
        self._seen, self._observed, self._factors = [], {}, {}
        super().__enter__()

    def __exit__(self, exc_type: Any, *rest: Any) -> None:
        super().__exit__(exc_type, *rest)
        missing = [name for name in self.likelihood or () if name not in self._seen]
        if missing and exc_type is None:
            raise ValueError(
                f"`likelihood` names {missing}, which the model does not have. Its sample sites "
                f"are {self._seen}."
            )
        if exc_type is None and self.likelihood is None and self.temper == "likelihood":
            self._warn_of_factors()

    def _warn_of_factors(self) -> None:
        rows = set[str]().union(*self._observed.values())
        names = [name for name, plates in self._factors.items() if plates & rows]
        if names and not is_untempered(self.temperature):
            warnings.warn(
                f"The factor {names[0]!r} has a term for each row, but counts as prior, so the "
                "temperature does not apply to it. If it is part of the likelihood, pass "
                f"`likelihood={[*self._observed, *names]}`.",
                stacklevel=4,
            )

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or self._is_jacobian(msg):
            return
        self._seen.append(msg["name"])
        if msg["is_observed"]:
            plates = {frame.name for frame in msg["cond_indep_stack"]}
            (self._factors if is_factor(msg) else self._observed)[msg["name"]] = plates
        if self.temper == "posterior" or self._is_likelihood(msg):
            scale(scale=1 / self.temperature).process_message(msg)

    def _is_likelihood(self, msg: Message) -> bool:
        if self.likelihood is not None:
            return msg["name"] in self.likelihood
        return msg["is_observed"] and not is_factor(msg)

    def _is_jacobian(self, msg: Message) -> bool:
        if not (is_factor(msg) and _JACOBIAN.search(msg["name"])):
            return False
        # Outside a scan the Jacobian follows its site; a scan replays it before its site.
        follows = self._seen and msg["name"].endswith(f"_{self._seen[-1]}_log_det")
        return bool(follows or msg.get("_control_flow_done"))


def unwrap_temper(
    model: Model, temperature: ArrayLike, kind: Temper, likelihood: str | Iterable[str] | None
) -> tuple[Model, Any, Temper, str | Iterable[str] | None]:
    """Moves the settings of an outermost `temper` handler out of the model."""
    if not isinstance(model, temper):
        return model, temperature, kind, likelihood
    if not is_untempered(temperature):
        raise ValueError("The model is already under `handlers.temper`: leave out `temperature`.")
    return model.fn, model.temperature, model.temper, model.likelihood or likelihood
