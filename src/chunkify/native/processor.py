"""The processor that code is compiled for. numba's settings can choose an older one."""

from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

_config: Any = numba.config


def _host_features() -> str:
    """The processor's features, as numba finds them."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return ""
    if not _config.ENABLE_AVX:
        features.update({name: False for name in features if name.startswith("avx")})
    return str(features.flatten())


NAME: str = _config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = _host_features() if _config.CPU_FEATURES is None else _config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
"""The 32-bit values in a vector. LLVM splits it where the registers are narrower."""
LINE = 64
"""The bytes in a line of the cache."""


def aligned_bytes(size: int) -> np.ndarray:
    """Allocate bytes that begin at a cache line."""
    block = np.empty(size + LINE, np.uint8)
    return block[-block.ctypes.data % LINE :][:size]
