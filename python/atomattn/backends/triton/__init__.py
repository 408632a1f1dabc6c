"""The Triton backend. `blocks` needs no Triton, and the other modules are imported once this backend is chosen."""
