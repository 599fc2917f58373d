"""Runs the workflow's jobs: requests, warm workers, records, staleness by content, and the archive of old reports.

Every job imports this package before it contacts a worker, so this file imports nothing.
"""
