"""Tells the core where pip puts the BLAS libraries that it loads on first use."""

import os
import sys

from . import _core


def announce_library_folders() -> None:
    for root in sys.path:
        for folder in ("scipy_openblas32/lib", "nvidia/cu13/lib", "nvidia/cublas/lib"):
            if os.path.isdir(path := os.path.join(root, folder)):
                _core.add_library_folder(path)
