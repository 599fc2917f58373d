"""The sources of evaluation prompts, which a config selects with `source`."""
