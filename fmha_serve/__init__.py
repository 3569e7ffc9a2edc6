"""An LLM server that routes and validates every attention call before the first request."""
