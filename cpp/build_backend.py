"""scikit-build-core's build backend, which also asks for NVIDIA's compiler packages where there is no nvcc."""

import os
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

# nvcc does not pin the packages that it needs, yet its ptxas cannot read the output of a newer nvvm.
COMPILER = [f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "nvvm", "cuda-crt", "cuda-runtime", "cuda-cccl")]


def compiler_requirements() -> list[str]:
    # The places where kernels.cmake looks.
    homes = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    candidates = [os.environ.get("CUDACXX", "nvcc"), "nvcc", *(f"{home}/bin/nvcc" for home in homes)]
    return [] if os.environ.get("ATOMATTN_ARCHS") == "none" or any(map(shutil.which, candidates)) else COMPILER


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + compiler_requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + compiler_requirements()
