"""Device code. Triton compiles it once for each dtype, head size and set of options: an option that is off is None.

No kernel reads a global constant. Triton 3.6 hashes those in a way that depends on which kernel ran first, so another
process would miss the cache on disk.
"""
