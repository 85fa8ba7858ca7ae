"""Checks of the arguments of scores."""

from numpyro_bnn._src.posterior import Prediction


def check_prediction(prediction: object, caller: str = "", *, classes: bool | None = None) -> None:
    """Requires a `Prediction` for the function ``caller``: of classes, numbers, or either."""
    if not isinstance(prediction, Prediction):
        raise ValueError(
            "`prediction` must be what `Posterior.predict` or `prior_predict` returns, got "
            f"{type(prediction).__name__}."
        )
    if classes is not None and prediction.is_classification != classes:
        wanted, held = ("classes", "numbers") if classes else ("numbers", "classes")
        raise ValueError(
            f"`{caller}` is for {wanted}, but site {prediction.site!r} holds {held}. Predict "
            "another `site`, or use `scores` and `plots.reliability`, which take either."
        )
