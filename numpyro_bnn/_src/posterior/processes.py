"""What `Posterior.predict` asks about a model's Gaussian processes."""

import numpy as np

from numpyro_bnn._src.model.errors import ModelError
from numpyro_bnn._src.model.processes.health import fatal_error
from numpyro_bnn._src.posterior.evaluation.forward import Forward, mixes_rows
from numpyro_bnn._src.posterior.inputs.binding import Inputs
from numpyro_bnn._src.posterior.members import MemberDraws


def needs_joint_draws(inputs: Inputs, share: MemberDraws) -> bool:
    """Whether an entry of the predicted site reads several rows of a GP."""
    call, structure = inputs.forward.call, share.posterior.target.structure
    processes = (
        structure.processes("is_conditional")
        if call.given
        else structure.processes("has_residuals")
    )
    if not processes:
        return False
    forward, vectors, _ = share._replace(num_samples=1).draw(inputs.forward, False)
    rows = 4 * max([*inputs.site.shape, *map(len, call.data.values()), 1])
    return bool(mixes_rows(forward, np.asarray(vectors)[0], inputs.site.name, processes, rows))


def explain_gaps(parts: list[MemberDraws], forward: Forward) -> ModelError:
    """The error for a prediction by a model with GPs that is not finite."""
    for share in parts:
        own, vectors, _ = share.lazily(forward)
        for i in range(len(vectors)):
            vector = np.asarray(vectors[i : i + 1])[0]
            position = own.params | own.layout.unravel(vector)
            if error := fatal_error(own.call, position, dict(own.sizes)):
                return error
    return ModelError("The prediction is not finite. See what `diagnose` says of the fit.")
