"""The help text for the arguments that several public functions and classes share."""

import re
import textwrap
from typing import TypeVar

_Documented = TypeVar("_Documented")

_SAMPLE = """\
store: A store, a view of one, or a path.
windows: Which windows, such as `RandomWindows(1000)` or `GridWindows()`.
times: Which dates a sample gets, such as `Times(8)`, if the store has dates. A field with dates is
    then `(channels, dates, *size)`, and the keys `time` and `time_mask` are added.
augment: Steps of `chunkify.augment`, as a list or a `Pipeline`; or `"nnunet"`.
transform: A function from one sample's dict to another, which runs last. If it has a parameter
    `rng`, that gets a NumPy generator which is seeded for the sample.
normalize: `"zscore"`, `"case"`, `"ct"`, `"percentile"` or a `Normalize`; or a mapping with one for
    each image or channel. By default, the stored values. All views of a split use the statistics of
    its first view.
fields: The fields to read. By default, all.
dtype: The images' type. By default, float32.
channels_last: Put the channel axis after the spatial ones.
image_fill: What an image's padding and nodata become, after normalising.
label_fill: What a label's padding and nodata become. By default `ignore_index`, but padding around
    a fully labelled case is background.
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

_MODEL = """\
model: Takes `(batch, channels, *size)`. If it returns a map of that window, overlapping windows are
    blended. If it returns one answer a window, each voxel takes the nearest answer. A list is an
    ensemble, whose outputs are averaged.
store: A store, a view of its cases or blocks, or a path.
setup: The training loader's `setup`, or its file. It supplies each argument below that says "as in
    training", unless you give one. A store that was prepared differently is refused.
normalize: As in training: the fitted `Normalize`, or `"case"`.
size: The window, as in training. Without a setup, the store's patch.
fields: The images that are joined as the model's channels, as in training. Without a setup, all.
times: The dates, as in training. In place of random dates, evenly spaced ones are taken.
    Consecutive dates are the latest ones.
image_fill: What padding and nodata become, as in training.
channels_last: The model takes and returns its channels last, as in training.
as_2d: A window's slices are channels, as in training, and the middle one is predicted.
label_map: The map of classes, as in training.
regions: The regions, as in training. `{}` says that there were none.
swap: The pairs of classes that a mirror exchanges, as in training's `Flip`.
transform: The loader's transform, if the model needs it. A setup does not store it.
overlap: The share of a window that it has in common with the next, or one for each axis.
step: For a model that gives one answer a window: the voxels from one window's centre to the next.
covers: What an output that is smaller than the window stands for: the whole `"window"` at a
    coarser resolution, or its `"middle"`.
mirror: Average over the mirror images along the given axes. True takes those of the training's
    `Flip`. If there was none, it takes all, or with `swap` the axis from left to right.
batch_size: By default 4, or 1,024 for one answer a window; fewer if they are large.
activation: `"softmax"`, `"sigmoid"` or a function, applied after blending.
classes: Give the likeliest class, and not the scores.
threshold: Give 1 where the only channel, or a region's, is above this."""

_OUTPUT = """\
output: Where the new store goes. Its classes have the numbers of the stored label.
overwrite: Replace a store that is at `output`.
quiet: Show no progress.
grid: `"source"` resamples the scores onto the source's grid first; `"store"` does not. By default,
    classes are chosen on the source's grid, and scores stay on the store's.
resume: Keep what an interrupted call with the same model and settings finished. For a plain
    function, give a text that stands for its weights.
part: Do only one share: `(i, n)` from 1, or `"auto"` for this rank or SLURM task. The same call
    without it then finishes the store."""

_TEXTS = {"sample": _SAMPLE, "loader": _LOADER, "model": _MODEL, "output": _OUTPUT}


def with_shared_help(item: _Documented) -> _Documented:
    """Fill in each line of a docstring such as `{sample arguments}`."""
    item.__doc__ = re.sub(
        r"^( *)\{(\w+) arguments\}$",
        lambda found: textwrap.indent(_TEXTS[found[2]], found[1]),
        item.__doc__ or "",
        flags=re.MULTILINE,
    )
    return item
