"""Standing in for a package: its modules, and the metadata by which other libraries detect it."""

import importlib.metadata
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str, version: str, packages: Iterable[str]) -> None:
        self._texts = {"METADATA": f"Name: {name}\nVersion: {version}\n", "top_level.txt": "\n".join(packages)}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def __init__(self) -> None:
        self.distributions: dict[str, _Distribution] = {}

    def find_spec(self, *_: object, **__: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> list[_Distribution]:
        wanted = context and context.name and context.name.lower().replace("-", "_")
        return [found for name, found in self.distributions.items() if not wanted or name == wanted]


_finder = _Finder()


def stand_in(distribution: str, version: str, modules: Mapping[str, ModuleType]) -> None:
    """Makes imports of these names give our modules, and the distribution appear to be installed."""
    for name, module in modules.items():
        if sys.modules.get(name, module) is not module:
            raise RuntimeError(f"{name} has been imported already: call install() before anything imports it")
    sys.modules.update(modules)
    packages = [name for name in modules if "." not in name]
    _finder.distributions[distribution] = _Distribution(distribution, version, packages)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _tell_transformers(distribution, packages)


def _tell_transformers(distribution: str, packages: list[str]) -> None:
    """It lists the distributions once, on import or in later releases on first use, and remembers what it has found."""
    names = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    names.get("PACKAGE_DISTRIBUTION_MAPPING", {}).update({package: [distribution] for package in packages})
    for name, function in names.items():
        if name.startswith(("is_flash_attn", "_package_distribution_mapping")) and hasattr(function, "cache_clear"):
            function.cache_clear()
