"""The package's layers and its behaviour on import."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import numpyro_bnn

LAYERS = [
    {"core", "linalg", "handlers"},
    {"curvature", "nn", "gp", "data"},
    {"mcmc", "vi", "models", "optim"},
    {"posterior"},
    {"methods", "storage"},
    {"diagnostics"},
    {"plots"},
]
ROOT = Path(numpyro_bnn.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("numpyro_bnn."))


def test_imports_go_downward_and_inference_knows_no_layers():
    level = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for other in set(imported_parts(path)) - {own}:
            assert level[other] < level[own] or level[own] == level[other] == 0, (path, other)
            assert other not in ("nn", "gp") or own == "models", (path, other)


def test_importing_changes_no_setting_and_loads_no_heavy_library():
    program = """
import sys, jax, numpyro
before = dict(jax.config.values)
import numpyro_bnn
assert before.items() <= jax.config.values.items()
assert not {"arviz", "matplotlib", "flax", "equinox", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Fails if a backend has started.
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


PUBLIC = {
    "": """Draws Gaussian Posterior Prediction Target data diagnose diagnostics fit gp handlers
        learn_temperature linalg mcmc merge methods models nn optim plots prior_check to_arviz
        update vi load save""",
    ".diagnostics": """ClassCorrelation Information Problem Report ScaleSweep Sensitivity
        TemperatureSweep accuracy brier choose_scale class_correlation class_dominance coverage crps
        diagnose ece expected_information learn_temperature nll prior_check prior_predict rmse
        learned_covariance scale_prior scale_sweep scores sensitivity to_arviz
        Certificate Curve Spectrum contraction effective_dimension mode_connectivity pac_bayes
        empirical_ntk limit_check prior_covariance Calibration sbc""",
    ".data": "from_batches shard",
    ".gp": "hsgp kernels latent marginal sparse",
    ".gp.kernels": """ArcSine Constant ConvNNGP Kernel Linear Matern12 Matern32 Matern52 NNGP NTK
        Periodic RBF RationalQuadratic SpectralMixture""",
    ".handlers": "temper",
    ".linalg": "Blocks Dense Diagonal Draws Factorized Gaussian Kronecker LowRank Mixture",
    ".mcmc": "EllipticalSlice MCLMC ParallelTempering SGHMC SGLD TemperedHMC TemperedNUTS",
    ".methods": """Method bayes_binn gaussian_mixture hmc ivon laplace learning_rule map_estimate
        mclmc mean_field nuts ogn parallel_tempering sghmc sgld vogn von
        elliptical_slice ensemble mc_dropout pac_bayes subspace swag""",
    ".models": "classification garch gp_classification gp_regression regression volatility",
    ".nn": """avg_pool conv dense equinox_module flax_module layer_norm lenet max_pool mlp priors
        resnet""",
    ".nn.priors": "ARD Binary Gaussian Hierarchical Laplace PointEstimate StudentT",
    ".optim": "IVONState ivon sample variance",
    ".plots": """class_correlation entropy_map expected_information predictive_bands prior_draws
        reliability scale_sweep sensitivity temperature_sweep training_trace
        covariance curve_loss loss_surface spectrum ranks""",
    ".vi": """AutoBayesBiNN AutoGaussianMixture AutoIVON AutoLaplace AutoMeanField AutoOGN AutoRule
        AutoVOGN AutoVON Rule estimates families steps""",
    ".vi.estimates": "GaussNewton Gradient Hessian Messages Probe Relaxation SquaredGradient",
    ".vi.families": """Binary DenseGaussian DiagonalGaussian Dropout FixedGaussian GaussianMixture
        MeanField""",
    ".vi.steps": "Plain SelfTuned",
}


@pytest.mark.parametrize("path", PUBLIC)
def test_public_names_are_never_lost_or_added_by_accident(path):
    module = importlib.import_module(f"numpyro_bnn{path}")
    assert set(module.__all__) == set(PUBLIC[path].split())
    assert all(getattr(module, name).__doc__ for name in module.__all__)
