"""Tells the build which torch to compile against, and pins the wheel to that one.

scripts/build-wheel joins several such wheels, and lifts the pin.
"""

import importlib.metadata
import sysconfig
from collections.abc import Mapping
from typing import Any

SUPPORTED = "torch>=2.11"


def _pin(version: str) -> str:
    # A local part such as +cpu is not on PyPI. The package checks the whole version on import.
    return "torch==" + version.partition("+")[0]


class Provider:
    """A dynamic-metadata provider for scikit-build-core."""

    def __init__(self) -> None:
        self._state = "wheel"

    def build_state(self, build_state: str) -> None:
        self._state = build_state

    def get_requires_for_dynamic_metadata(self, _settings: Mapping[str, Any]) -> list[str]:
        # pip's isolated build hides the environment's packages from imports, but we must still
        # build for the torch that the user has, or installing would replace it.
        found = importlib.metadata.distributions(name="torch", path=[sysconfig.get_path("platlib")])
        return [_pin(torch.version) for torch in found][:1] or [SUPPORTED]

    def dynamic_metadata(
        self, _settings: Mapping[str, Any], _project: Mapping[str, Any]
    ) -> dict[str, list[str]]:
        if self._state == "sdist":
            return {"dependencies": [SUPPORTED]}
        try:
            return {"dependencies": [_pin(importlib.metadata.version("torch"))]}
        except importlib.metadata.PackageNotFoundError:
            raise RuntimeError(
                f"torch-dtr is built against torch; run: pip install '{SUPPORTED}'"
            ) from None

    def dynamic_wheel(self, _settings: Mapping[str, Any]) -> dict[str, bool]:
        return {"dependencies": True}
