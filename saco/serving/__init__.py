"""An HTTP server for a moderated model, compatible with OpenAI's images API."""
