"""The study's config: reading and merging YAML layers, the typed schema, and the cache keys derived from it."""
