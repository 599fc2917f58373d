"""Derives a study's jobs and file paths from its config, without running any of them."""
