"""scikit-learn's digits, and the network that several examples fit to them."""

import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import numpyro_bnn as bnn


def load(num_rows=None):
    """Training inputs, test inputs, training labels and test labels.

    ``num_rows`` keeps that many training rows, with the classes in proportion.
    """
    pixels, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        pixels / 8 - 0.6, labels, test_size=0.2, random_state=0, stratify=labels
    )
    if num_rows is not None:
        x, _, y, _ = train_test_split(x, y, train_size=num_rows, random_state=0, stratify=y)
    return x, x_test, y, y_test


def network(x, y=None):
    logits = bnn.nn.mlp("net", x, [200, 10])
    with numpyro.plate("data", len(x)):
        numpyro.sample("y", dist.Categorical(logits=logits), obs=y)
