"""SimpleITK, ready for use on several threads."""

import contextlib
import functools
from typing import Any

from chunkify.runtime.threads import first_use


def simple_itk() -> Any:
    """Return the module. Never import it otherwise."""
    with first_use:
        return _warmed_up()


@functools.cache
def _warmed_up() -> Any:
    """Use each part of ITK once.

    ITK enters each of its globals into one table when it is first needed, without a lock. If two
    threads do so at once, the process crashes, or hangs when it exits.
    """
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.GetRegisteredImageIOs()
    reader.SetImageIO("NrrdImageIO")  # It has a global of its own, which a failed read makes too.
    reader.SetFileName(__file__)
    with contextlib.suppress(RuntimeError):
        reader.ReadImageInformation()
    resampler = SimpleITK.ResampleImageFilter()
    resampler.SetNumberOfThreads(1)
    resampler.SetSize([1, 1])
    resampler.Execute(SimpleITK.Image([1, 1], SimpleITK.sitkFloat32))
    return SimpleITK
