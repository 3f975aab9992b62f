"""An LLM server for KServe."""
