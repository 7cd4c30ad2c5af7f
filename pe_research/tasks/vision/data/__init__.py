"""Data sets of real images. TFDS is slow to import, so it loads on first use."""
