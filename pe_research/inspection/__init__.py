"""A trained model in the user's hands: `load`, and the diagnostics of `inspect`."""
