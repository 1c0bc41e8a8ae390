"""What each backend offers, merged, and the part that each caller sees."""
