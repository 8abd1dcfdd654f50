"""The help text for the arguments that the loaders and the dataset share."""

import textwrap
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_SAMPLE = """\
store: A store, a view of one, or a path.
windows: Which windows, such as `RandomWindows(1000)` or `GridWindows()`.
augment: Steps of `chunkify.augment`, as a list or a `Pipeline`; or `"nnunet"`.
transform: A function from one sample's dict to another, which runs last. If it has a parameter
    `rng`, that gets a NumPy generator which is seeded for the sample.
normalize: `"zscore"`, `"case"`, `"ct"`, `"percentile"` or a `Normalize`; or a mapping with one for
    each image. By default, the stored values. A split's views all use its first side's statistics.
fields: The fields to read. By default, all.
dtype: The images' type. By default, float32.
channels_last: Put the channel axis after the spatial ones.
image_fill: What an image's padding and nodata become, after normalising.
label_fill: The same for labels. By default `ignore_index`, but padding around a fully labelled case
    is background.
label_map: New numbers for classes, as in `{4: 3}`, or for one label, `{"cover": {4: 3}}`.
regions: Make the first label one 0/1 channel for each region, as in `{"whole": (1, 2, 4)}`.
as_2d: For a 2D model on volumes: an image's slices become channels, and a label keeps its middle.
valid: Add the key `valid`, which is true where every image has data.
attrs: The attrs to add, by name; or True for all numeric ones.
deep_supervision: Scales such as `[0.5, (1, 0.25, 0.25)]`. They add `label_levels`: the first label,
    and then a smaller one for each scale."""

_LOADER = """\
batch_size: The windows in a batch, on each rank.
shuffle: Take the windows in another order in each epoch.
seed: Makes the order, all augmenting, and windows without a seed of their own repeatable.
drop_last: Leave out a last batch that is not full.
exact: On several ranks, leave out no window, even if a rank then gets a batch more. It is the
    default unless the windows are shuffled, or drawn anew in each epoch.
threads: By default, one for each core that this process may use, up to 16.
rank: This process's number, from 0.
world_size: The number of ranks that share the windows.
as_tuple: Give `(x, y)` in place of a dict; or a tuple of the keys named.
collate_fn: Makes a batch from a list of samples, where stacking will not do."""


def with_shared_help(cls: _Class) -> _Class:
    """Fill in `{sample arguments}` and `{loader arguments}` in a class's docstring."""
    text = cls.__doc__ or ""
    for marker, shared in (("{sample arguments}", _SAMPLE), ("{loader arguments}", _LOADER)):
        for line in text.splitlines():
            if marker in line:
                text = text.replace(line, textwrap.indent(shared, line.removesuffix(marker)))
    cls.__doc__ = text
    return cls
