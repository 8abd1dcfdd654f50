"""`as_tuple=`: a batch as `(x, y)`, or as a tuple of the keys that the user names."""

from collections.abc import Mapping
from typing import Any

from chunkify.errors import UsageError, listing, suggestion
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.reshaping import LEVELS


def batch_as_tuple(batch: Any, wanted: bool | tuple[str, ...], pipeline: SamplePipeline) -> Any:
    """Make the tuple. By default it has the image, and a target, label, keypoints or attr."""
    if not isinstance(batch, Mapping):
        return batch  # A collate_fn has given it a form of its own.
    keys = _default_keys(batch, pipeline) if isinstance(wanted, bool) else wanted
    for key in keys:
        if key not in batch:
            hint = suggestion(key, batch)
            raise UsageError(f"as_tuple names {key!r}, which a batch lacks. {hint}")
    return tuple(batch[key] for key in keys)


def _default_keys(batch: Mapping[str, Any], pipeline: SamplePipeline) -> tuple[str, ...]:
    """Return the keys of `x` and `y`. Refuse if there are several of either."""
    spec = pipeline.spec
    images = [key for key in spec.images if key in batch]
    fields = [key for key in spec.outputs if key not in (*spec.images, "valid")]
    by_preference = (
        ["target"] if pipeline.bound.has_target else [],
        [*fields, "keypoints"],
        ["target"],
        [key for key in spec.attrs if key != "present"],
    )
    in_batch = ([key for key in keys if key in batch] for keys in by_preference)
    answers = next(filter(None, in_batch), [])
    if len(images) > 1 or len(answers) > 1:
        raise UsageError(
            f"A tuple (x, y) cannot hold all of {listing([*images, *answers])}. Name its keys, "
            f"as in as_tuple={(*images, *answers)}, or load fewer fields=."
        )
    if LEVELS in batch and answers == [spec.reshaping.label]:
        answers = [LEVELS]
    return (*(images or spec.images[:1]), *answers)
