"""Rewind: `method` has the control flow, which calls `inpainting`, `rewording` and `attribution`."""
