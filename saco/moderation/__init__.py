"""Moderation at run time: the moderator, resumable batches, and the classification of existing images."""
