"""Utilities that every other package may use: errors, files, images, seeds, devices and kernels."""
