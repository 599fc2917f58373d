"""Infinity's networks, schedules and checkpoints. Outside `engine`, only code that edits or trains them imports it."""

import lazy_loader

# Makes `saco.infinity.schedules` available after a plain `import saco`.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["schedules"])
