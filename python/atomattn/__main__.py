"""`python -m atomattn info`: what is installed, and what each device would run."""

import argparse
import importlib.metadata
import platform

import torch

from atomattn import _C
from atomattn.backends import devices
from atomattn.params.hardware import schedules_of


def describe_gpu(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    try:
        verdict = f"{devices.backend_of(device)} backend, sm{schedules_of(device)} kernels"
    except (RuntimeError, ValueError) as error:
        verdict = f"refused: {error}"
    return f"{torch.cuda.get_device_name(device)} (sm{major}{minor}), {verdict}"


def info() -> dict[str, str]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {
        "atomattn": importlib.metadata.version("atomattn"),
        "python": platform.python_version(),
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "architectures": ", ".join(f"sm{arch}" for arch in _C.archs) or "none",
        "cpu": f"{devices.backend_of(torch.device('cpu'))} backend",
        **{str(gpu): describe_gpu(gpu) for gpu in gpus},
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m atomattn")
    parser.add_argument("command", choices=["info"], help="print the versions, built architectures and devices")
    parser.parse_args()
    for name, value in info().items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
