"""Which sessions to start before a call needs them, and how many the host has memory for."""
