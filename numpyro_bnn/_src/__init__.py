"""The implementation. Nothing here is public: the modules beside this folder re-export what is."""

# ArviZ leaves NumPyro to be loaded lazily. A submodule that is imported first then loads twice.
from numpyro import handlers as handlers
