"""The MONAI Deploy App SDK, imported without a library path set by hand."""

import ctypes
from importlib.metadata import files

from fas_monai.core.errors import require_extra

require_extra("deploy", "MONAI Deploy", "holoscan", "highdicom")

# Holoscan links the CUDA runtime even on a CPU, and does not look where pip puts it.
for _library in files("nvidia-cuda-runtime") or ():
    if _library.name.startswith("libcudart.so"):
        ctypes.CDLL(str(_library.locate()), ctypes.RTLD_GLOBAL)

from monai.deploy.conditions import CountCondition  # noqa: E402
from monai.deploy.core import Application, Operator  # noqa: E402

__all__ = ["Application", "CountCondition", "Operator"]
