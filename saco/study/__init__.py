"""A study: its config, the plan derived from it, its stages, and the files that they store."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["token_maps"])
