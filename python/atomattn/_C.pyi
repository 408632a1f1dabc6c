# The compiled module. Its structs and functions are defined in cpp/ alone, and tests check their fields.
from typing import Any

def __getattr__(name: str) -> Any: ...
