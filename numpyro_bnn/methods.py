"""Methods for `fit`. Every argument of every factory has a default that works."""

from numpyro_bnn._src.algorithms.averaging.ensemble import ensemble
from numpyro_bnn._src.algorithms.averaging.mc_dropout import mc_dropout
from numpyro_bnn._src.algorithms.averaging.subspace import subspace
from numpyro_bnn._src.algorithms.averaging.swag import swag
from numpyro_bnn._src.algorithms.laplace.laplace import laplace
from numpyro_bnn._src.algorithms.laplace.map import map_estimate
from numpyro_bnn._src.algorithms.mcmc.elliptical_slice import elliptical_slice
from numpyro_bnn._src.algorithms.mcmc.hmc import hmc
from numpyro_bnn._src.algorithms.mcmc.mclmc import mclmc
from numpyro_bnn._src.algorithms.mcmc.nuts import nuts
from numpyro_bnn._src.algorithms.mcmc.parallel_tempering import parallel_tempering
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sghmc import sghmc
from numpyro_bnn._src.algorithms.mcmc.sgmcmc.sgld import sgld
from numpyro_bnn._src.algorithms.method import Method
from numpyro_bnn._src.algorithms.vi.bayes_binn import bayes_binn
from numpyro_bnn._src.algorithms.vi.gaussian_mixture import gaussian_mixture
from numpyro_bnn._src.algorithms.vi.ivon import ivon
from numpyro_bnn._src.algorithms.vi.mean_field import mean_field
from numpyro_bnn._src.algorithms.vi.pac_bayes import pac_bayes
from numpyro_bnn._src.algorithms.vi.rule.method import learning_rule
from numpyro_bnn._src.algorithms.vi.vogn import ogn, vogn
from numpyro_bnn._src.algorithms.vi.von import von

__all__ = [
    "Method",
    "bayes_binn",
    "elliptical_slice",
    "ensemble",
    "gaussian_mixture",
    "hmc",
    "ivon",
    "laplace",
    "learning_rule",
    "map_estimate",
    "mc_dropout",
    "mclmc",
    "mean_field",
    "nuts",
    "ogn",
    "pac_bayes",
    "parallel_tempering",
    "sghmc",
    "sgld",
    "subspace",
    "swag",
    "vogn",
    "von",
]
