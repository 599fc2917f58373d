"""The prompt filter, its word lists, and NudeNet. docs/safety.md has the rules that they enforce."""
