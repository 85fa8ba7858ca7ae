"""Whether a classifier's prior is wide enough for its labels, judged before any fit.

The prior's draws of the logits give their covariance over rows. A Gaussian process with that
covariance is fitted to some rows and scored on the others, as it is and with larger logits.
"""

import numpy as np
import scipy.optimize
from scipy.special import log_softmax

WIDENING = 4.0  # The factor on the logits of the wider prior that is tried.
_MIN_ROWS = 100  # Fewer rows leave too few held out to compare two losses.
_MAX_ROWS = 1200  # The eigendecomposition takes cubic time in the rows.
_MAX_FUNCTIONS = 2000  # The draws times the classes that estimate the covariance.
_RANK = 200  # The eigenvectors that are kept as features, which keeps the fit small.


def held_out_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """Each held-out row's log loss, under the prior and one that is `WIDENING` times as wide.

    Args:
        logits: Prior draws, of shape (draws, rows, classes).
        labels: A class for each row. With too few rows the result is None.
    """
    if len(labels) < _MIN_ROWS:
        return None
    rows = np.random.default_rng(0).permutation(len(labels))[:_MAX_ROWS]
    count, classes = 3 * len(rows) // 4, logits.shape[-1]
    chosen = logits[: max(_MAX_FUNCTIONS // classes, 10), rows].astype(float)
    chosen = (chosen - chosen.mean(axis=-1, keepdims=True)) * np.sqrt(classes / max(classes - 1, 1))
    functions = chosen.transpose(1, 0, 2).reshape(len(rows), -1)
    values, vectors = np.linalg.eigh(functions @ functions.T / functions.shape[1])
    features = vectors[:, -_RANK:] * np.sqrt(values[-_RANK:].clip(min=0))
    known, power = np.eye(classes)[labels[rows]], 0.75 * len(labels) / count

    def losses(factor: float) -> np.ndarray:
        x = factor * features

        def energy(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(-1, classes)
            logs = log_softmax(x[:count] @ weights, axis=1)
            slope = power * x[:count].T @ (np.exp(logs) - known[:count]) + weights
            return flat @ flat / 2 - power * np.sum(known[:count] * logs), slope.ravel()

        start, options = np.zeros(x.shape[1] * classes), {"maxiter": 200}
        mode = scipy.optimize.minimize(energy, start, jac=True, method="L-BFGS-B", options=options)
        logs = log_softmax(x[count:] @ mode.x.reshape(-1, classes), axis=1)
        return -np.sum(known[count:] * logs, axis=1)

    return np.stack([losses(1.0), losses(WIDENING)])
