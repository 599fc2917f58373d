"""Baselines that need no training: negative prompt, word filter, SLVAR and the output checker."""
