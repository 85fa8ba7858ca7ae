"""MultiSWAG against a deep ensemble, SWAG and the MAP under shift: Fashion-MNIST, 784-256-10.

Every network takes the same number of steps, 20 epochs of the first 50,000 training rows. The other
10,000 choose the temperature that suits the MAP best, which all the methods then share. The scores
are on the 10,000 test rows, with Gaussian noise in units of the pixels' spread, or rotated.
"""

import _fashion
import jax
import numpy as np
import scipy.ndimage

import numpyro_bnn as bnn

ROWS, BATCH, EPOCHS, MEMBERS, DRAWS = 50_000, 128, 20, 5, 20


def shifts(x):
    """The test inputs under each shift, with its name."""
    yield "none", x
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    for scale in (0.5, 1, 2):
        yield f"noise {scale}", x + scale * noise
    for angle in (10, 20, 40):
        images = scipy.ndimage.rotate(
            x.reshape(-1, 28, 28), angle, (1, 2), reshape=False, order=1, cval=x.min()
        )
        yield f"{angle} degrees", images.reshape(x.shape)


def main():
    parser = _fashion.parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    key, steps = jax.random.key(options.seed), EPOCHS * (ROWS // BATCH)
    x, y = _fashion.load(options.data, "train")
    x_test, y_test = _fashion.load(options.data, "t10k")

    def fit(method, temperature):
        rows = x[:ROWS], y[:ROWS]
        return bnn.fit(
            _fashion.model, key, *rows, method=method, batch_size=BATCH, temperature=temperature
        )

    point, swag = bnn.methods.map_estimate(num_steps=steps), bnn.methods.swag(num_steps=steps)
    points = {temperature: fit(point, temperature) for temperature in (3, 1, 0.3, 0.1)}
    losses = {t: bnn.diagnostics.nll(p.predict(key, x[ROWS:]), y[ROWS:]) for t, p in points.items()}
    temperature = min(losses, key=losses.get)
    print("The MAP's validation NLL:", *(f"{loss:.3f} at T = {t}." for t, loss in losses.items()))

    ensemble, multiswag = (
        fit(bnn.methods.ensemble(method, num_members=MEMBERS), temperature)
        for method in (point, swag)
    )
    posteriors = {
        "MAP": (points[temperature], None),
        "ensemble": (ensemble, None),
        "SWAG": (multiswag.members[0], DRAWS),
        "MultiSWAG": (multiswag, MEMBERS * DRAWS),
    }
    print(f"Test NLL (accuracy) at T = {temperature}, JAX {jax.__version__}")
    print(f"{'shift':12}" + "".join(f"{name:>16}" for name in posteriors))
    for name, inputs in shifts(x_test):
        scores = [
            bnn.diagnostics.scores(posterior.predict(key, inputs, num_samples=draws), y_test)
            for posterior, draws in posteriors.values()
        ]
        print(f"{name:12}" + "".join(f"{s['nll']:8.3f} ({s['accuracy']:.3f})" for s in scores))


if __name__ == "__main__":
    main()
