"""The bundled models, mini and wide: their weights, synthetic datasets and ground truth.

Inference needs nothing from `saco.mini.training`, which holds all the training code.
"""
