"""Hooks that make other libraries run their attention here. Each imports its library only when it is imported."""
