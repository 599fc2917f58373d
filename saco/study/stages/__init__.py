"""The functions that the workflow's rules call.

A stage function's parameters are named by its rule and are part of the job's cache key, so renaming one makes the
stored results stale.
"""
