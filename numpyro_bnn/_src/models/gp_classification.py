"""A ready-made Gaussian process for class labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from numpyro_bnn._src.models.base import LabelModel
from numpyro_bnn._src.models.gp_starts import rough_scales
from numpyro_bnn._src.models.process import (
    LATENT_ROWS,
    KernelName,
    Process,
    choose_inducing,
    deep_layers,
)
from numpyro_bnn._src.models.tables.encoding import Encoding
from numpyro_bnn._src.models.tables.labels import Labels
from numpyro_bnn._src.models.tables.scalers import InputScaler
from numpyro_bnn._src.models.tables.table import check_same_length
from numpyro_bnn._src.nn.pytree import pytree

# The prior median of the logits' standard deviation. A logit of 2 is a probability of 0.88.
_AMPLITUDE = 2.0
# The default inducing points. With over two classes each class has its own GP, so there are fewer.
_BINARY_INDUCING, _MULTICLASS_INDUCING = 128, 64


@pytree("x_scaler", "f")
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GPClassification(LabelModel):
    """The model that `gp_classification` returns."""

    f: Process

    def __repr__(self) -> str:
        count = len(self.labels.values)
        return f"GPClassification(features={self.inputs.width}, classes={count}, {self.f})"

    def forward(self, x: jax.Array, y: jax.Array | None = None) -> jax.Array:
        x, count = self.x_scaler.standardise(x), len(self.labels.values)
        if count == 2:
            fn = dist.Bernoulli(logits=self.f.values(x, _AMPLITUDE))
        else:
            fn = dist.Categorical(logits=self.f.values(x, _AMPLITUDE, count))
        with numpyro.plate("data", len(x)):
            return numpyro.sample("y", fn, obs=y)


def gp_classification(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelName = "matern52",
    ard: bool | None = None,
    num_components: int = 5,
    num_inducing: int | None = None,
    hidden: Sequence[int] | None = None,
    num_features: int = 2,
) -> GPClassification:
    """Builds a Gaussian process classifier, with priors on the kernel's hyperparameters.

    For two classes, the GP ``"f"`` is the log odds of the second. For more, each class has its own
    logit, and all share the kernel. The GP sees standardised inputs. The model takes your labels as
    they are, and its observed site ``"y"`` holds their indices in ``model.classes``, the sorted
    training labels.

    Args:
        x: The training inputs, as for `gp_regression`.
        y: One label for each row: strings, booleans or whole numbers.
        kernel: ``"matern52"`` (the default), ``"matern32"``, ``"matern12"``, ``"rbf"``, or
            ``"spectral_mixture"`` for patterns that repeat, which starts from the data's spectrum.
        ard: Whether each column has its own lengthscale (automatic relevance determination). By
            default it does for up to 50 columns. A spectral mixture always has one for each column.
        num_components: The number of components of a spectral mixture. The default is 5.
        num_inducing: The most inducing points of a sparse GP, or 0 for a latent value at each row.
            By default the GP is sparse above 250 rows, with 128 points for two classes and 64 for
            more. A sparse GP's hyperparameters are point estimates.
        hidden: For a deep kernel, the sizes of the hidden layers of a network ``"net"`` whose
            outputs the kernel reads. ``()`` gives a linear map. By default there is no network.
        num_features: The number of outputs of that network. The default is 2.

    Returns:
        A NumPyro model ``model(x, y=None)``, to pass to `fit` with the same data.

    Raises:
        ValueError: If the data are empty or of unequal lengths, a value cannot be read, a
            label is missing or fractional, or there is only one class.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import numpyro_bnn as bnn
        >>> x = np.linspace(-3, 3, 30)
        >>> y = np.where(abs(x) < 1.5, "inside", "outside")
        >>> model = bnn.models.gp_classification(x, y, num_inducing=8)
        >>> key, method = jax.random.key(0), bnn.methods.von(num_steps=100)
        >>> posterior = bnn.fit(model, key, x, y, method=method, progress_bar=False)
        >>> posterior.predict(key, np.array([-2.5, 0.0, 2.5])).labels.tolist()
        ['outside', 'inside', 'outside']

    References:
        Rasmussen and Williams, `Gaussian Processes for Machine Learning
        <https://www.gaussianprocess.org/gpml/>`__, 2006.

        Wilson, Hu, Salakhutdinov and Xing, `Deep Kernel Learning
        <https://arxiv.org/abs/1511.02222>`__, 2016.
    """
    layers, inputs = deep_layers(hidden, num_features), Encoding.of_inputs(x, for_kernel=True)
    x, labels = inputs.read(x), Labels.of(y)
    check_same_length(x, y)
    x_scaler = InputScaler.of(x, inputs.is_indicator)
    x, one_hot = x_scaler.on_host(x), np.eye(len(labels.values))[labels.indices(y)]
    default = _BINARY_INDUCING if len(labels.values) == 2 else _MULTICLASS_INDUCING
    inducing = choose_inducing(x, num_inducing, LATENT_ROWS, default)
    scales = rough_scales(x, one_hot, inducing)._replace(amplitude=_AMPLITUDE)
    options: dict[str, Any] = {"kernel": kernel, "num_components": num_components, "layers": layers}
    f = Process.of("f", x, one_hot / one_hot.std(), scales, inducing, ard=ard, **options)
    return GPClassification(inputs=inputs, labels=labels, x_scaler=x_scaler, f=f)
