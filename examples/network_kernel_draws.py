"""Functions drawn from the kernel of one infinite layer of erf units, as its two scales vary.

A unit's step is about 1 / weight scale wide, and lies within about bias scale / weight scale of
zero. So larger weights make rougher functions, and larger biases spread the roughness over a wider
range. Every panel uses the same random numbers.
"""

import _options
import jax
import matplotlib.pyplot as plt
import numpy as np

from numpyro_bnn.gp import kernels

WEIGHT_SCALES, BIAS_SCALES = (1, 5, 25), (0.5, 5, 50)


def main():
    options = _options.parse(__doc__)
    jax.config.update("jax_enable_x64", True)  # A smooth kernel's matrix is nearly singular.
    x = np.linspace(-4, 4, 50 if options.quick else 600)
    noise = np.random.default_rng(0).normal(size=(len(x), 4))

    figure, axes = plt.subplots(
        3, 3, figsize=(11, 8), sharex=True, sharey=True, layout="constrained"
    )
    for row, weight_scale in zip(axes, WEIGHT_SCALES, strict=True):
        for ax, bias_scale in zip(row, BIAS_SCALES, strict=True):
            values, vectors = np.linalg.eigh(kernels.ArcSine(weight_scale, bias_scale)(x))
            root = vectors * np.sqrt(values.clip(0)) @ vectors.T
            ax.plot(x, root @ noise, lw=1.2)
            ax.set(title=f"weight scale {weight_scale}, bias scale {bias_scale}")
    figure.supxlabel("x")
    figure.supylabel("f(x)")
    figure.savefig(options.output / "network_kernel_draws.png", dpi=110)


if __name__ == "__main__":
    main()
