"""Where secrets come from, who may have them, and keeping them out of replies."""
