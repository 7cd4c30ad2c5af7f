"""Results know the code that made them, by what it computes.

A unit stores a digest of its source and a probe of its behaviour. While the digest is the same,
nothing is computed. Otherwise the probe is made again, and the two are compared.
"""
