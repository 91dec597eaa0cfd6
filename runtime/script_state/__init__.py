"""Captures the imports and the state of a script in the submitter, and applies them in fork servers and workers."""
