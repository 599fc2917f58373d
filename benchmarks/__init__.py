"""Benchmarks of speed and quality. docs/performance.md has the commands and the current results.

Timings are only comparable within one run.
"""
