"""Trains the bundled models and their ground truth segmenters on the CPU.

`mini_model.train` and `wide_model.train` are the entry points. No other package imports this one.
"""
