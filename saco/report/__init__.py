"""Renders a study's results as tables, charts, galleries and an HTML page, and exports its images."""
