"""Books: their contents and file format, token matching, and gate inference."""
