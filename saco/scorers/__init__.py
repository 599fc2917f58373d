"""Image scorers, one per module; the registry of metrics; and the statistics that aggregate them.

The detector and rater registries import every module of this package when a config is read. A module therefore
imports a slow or optional dependency, such as open_clip, only in the function that uses it.
"""
