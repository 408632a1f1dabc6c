"""Device code. Triton compiles it once for each dtype, head size and set of options: an option that is off is None."""
