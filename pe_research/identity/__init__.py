"""Results know the code that made them, by its behaviour."""
