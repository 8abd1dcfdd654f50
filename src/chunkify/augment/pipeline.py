"""A list of steps, and nnU-Net's."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from chunkify.augment.intensity import Blur, Contrast, Gain, Gamma, LowResolution, Noise
from chunkify.augment.mask import Mask
from chunkify.augment.spatial import Elastic, Flip, ResizedCrop, Rotate, Zoom
from chunkify.augment.step import Step
from chunkify.errors import UsageError, check_choice, shown
from chunkify.geometry.boxes import Shape, parse_extent

_PRESETS = ("nnunet",)
_ANISOTROPIC = 3
"""A 3D patch is turned within slices if its longest edge is over this multiple of its first."""
_OBLONG = 1.5
"""A 2D patch is turned only a little if the ratio of its edges exceeds this."""


@dataclass(init=False)
class Pipeline:
    """A list of steps, with options that apply to all of them.

    A loader copies its pipeline, so edit `steps` before you make the loader.

    Args:
        steps: The steps. The spatial ones come first, as one resampling, and then the others.
        labels: How labels are resampled. `"nearest"` takes the nearest voxel's class, and
            `"linear"` the class with the largest interpolation weight among the neighbours.
        fill_first: Fill padding and nodata before the intensity steps, which then treat them as
            real voxels. nnU-Net does this.

    Example:
        >>> from chunkify import augment as A
        >>> steps = A.Pipeline([A.Rotate(30), A.Noise(0.1)], labels="linear")
        >>> [batch] = chunkify.Loader("ct.zarr", chunkify.RandomWindows(2), 2, augment=steps)
        >>> batch["matrix"].shape
        (2, 4, 4)
    """

    steps: list[Step]
    labels: str
    fill_first: bool = False

    def __init__(
        self, steps: Iterable[Step], labels: str = "nearest", *, fill_first: bool = False
    ) -> None:
        self.fill_first = fill_first
        check_choice("labels", labels, ("nearest", "linear"))
        is_list = isinstance(steps, Iterable) and not isinstance(steps, str)
        self.steps = list(steps) if is_list else [steps]  # type: ignore[list-item]
        self.labels = labels
        for step in self.steps:
            if not isinstance(step, Step):
                raise UsageError(
                    f"{shown(step)} is no step of chunkify.augment. Give steps such as Flip() or "
                    "Rotate(30), and pass a function or another library's transform as transform=."
                )
        for kind in (Elastic, ResizedCrop, Mask):
            if sum(isinstance(step, kind) for step in self.steps) > 1:
                raise UsageError(f"A pipeline can have one {kind.__name__}. Remove the others.")

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)


Augment = Pipeline | Sequence[Step] | str | None


def as_pipeline(augment: Augment, size: Shape) -> Pipeline | None:
    """`augment=` as a new, checked `Pipeline`, which the user's later edits do not affect."""
    if isinstance(augment, str):
        check_choice("augment", augment, _PRESETS)
        return nnunet(size)
    if isinstance(augment, Pipeline):
        return Pipeline(augment.steps, augment.labels, fill_first=augment.fill_first)
    return None if augment is None else Pipeline(augment)


def nnunet(patch: Sequence[int]) -> Pipeline:
    """nnU-Net's default training augmentation, which `augment="nnunet"` stands for.

    Args:
        patch: The window's size, with one number for each axis. It decides the rotations.

    Example:
        >>> chunkify.augment.nnunet((16, 128, 128)).steps[0]
        Rotate(180, axes=(1, 2), p=0.2)
    """
    edges = [edge or 0 for edge in parse_extent(patch, "patch")]
    if not all(edges) or isinstance(patch, int):
        raise UsageError(
            f"nnunet needs the window's size on each axis, as in (96, 96, 96), not {shown(patch)}."
        )
    long = tuple(axis for axis, edge in enumerate(edges) if edge > 1)
    axes = long if 0 < len(long) < len(edges) else None
    flip_axes = axes
    if len(long) == 2:
        short, longer = sorted(edges[axis] for axis in long)
        degrees = 15 if longer / short > _OBLONG else 180
    elif len(long) == 3 and max(edges) / edges[0] > _ANISOTROPIC:
        degrees, axes = 180, (1, 2)
    else:
        degrees = 30
    turn = [Rotate(degrees, axes, p=0.2)] if len(long) > 1 else []
    steps = [
        *turn,
        Zoom(0.7, 1.4, axes=axes, inverse=True, p=0.2),
        Noise(0.1, p=0.1),
        Blur(0.5, 1, p=0.2, per_channel=True, channel_p=0.5),
        Gain(0.75, 1.25, p=0.15, per_channel=True),
        Contrast(0.75, 1.25, p=0.15, per_channel=True),
        LowResolution(0.5, 1, axes=axes, p=0.25, per_channel=True, channel_p=0.5),
        Gamma(0.7, 1.5, invert=True, keep_stats=True, p=0.1, per_channel=True),
        Gamma(0.7, 1.5, keep_stats=True, p=0.3, per_channel=True),
        Flip(flip_axes),
    ]
    return Pipeline(steps, labels="linear")
