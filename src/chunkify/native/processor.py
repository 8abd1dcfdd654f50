"""The processor that code is compiled for. numba's variables can name a lesser one."""

from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

_config: Any = numba.config

NAME: str = _config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = get_host_cpu_features() if _config.CPU_FEATURES is None else _config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
"""The 32-bit values in a vector. LLVM splits it where the registers are narrower."""
LINE = 64
"""The bytes in a line of the cache."""


def aligned_bytes(size: int) -> np.ndarray:
    """New memory that begins at a line."""
    block = np.empty(size + LINE, np.uint8)
    return block[-block.ctypes.data % LINE :][:size]
