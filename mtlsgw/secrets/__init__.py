"""Secrets: where they come from, who may have them, and keeping them out of replies."""
