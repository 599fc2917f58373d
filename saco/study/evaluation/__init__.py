"""Evaluation of stored scores: per-image metric values, their estimates, and each image's verdict."""
