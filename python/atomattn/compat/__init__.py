"""Other libraries' signatures, built on the public calls."""
