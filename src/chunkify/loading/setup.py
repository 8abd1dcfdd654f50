"""`Setup`: all that a model needs to be run on new data."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from chunkify.augment.spatial import Flip
from chunkify.errors import UsageError
from chunkify.files.outputs import output_path, replacing
from chunkify.files.runs import one_run
from chunkify.files.text import given_name
from chunkify.geometry.boxes import Patch, format_shape
from chunkify.loading.mismatches import matched_images
from chunkify.loading.normalize import Normalize
from chunkify.loading.pipeline import SamplePipeline
from chunkify.spec.dates import Times
from chunkify.spec.roles import IMAGE
from chunkify.spec.rules import Legend, StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.preparation import (
    SETUP_KEY,
    SETUP_VERSION,
    no_setup,
    read_setup,
    spec_for_others,
)
from chunkify.store.store import Store, as_view

_PATH = re.compile(
    r"[/\\].*(\.\w+$|[/\\])|\.(nii|gz|nrrd|mha|dcm|tiff?|png|jpe?g|npy)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Samples:
    """How a loader made its samples. This is stored, so a new field needs a default."""

    size: Patch
    fields: tuple[str, ...]
    normalize: Normalize | None
    image_fill: str
    """As text, since JSON has no NaN."""
    label_fill: int | None
    label_map: dict[str, dict[int, int]]
    regions: dict[str, list[int]]
    as_2d: bool
    channels_last: bool
    answer: str
    """The key of a batch whose classes the model learnt, if there is one."""
    answer_classes: dict[int, str]
    """The classes of `answer`, unless it is a label, whose legend has them."""
    swap: list[tuple[int, int]]
    """The pairs of the answer's classes that a mirror exchanges, by their stored numbers."""
    flipped_axes: list[int]
    times: Times | None = None
    keypoints: tuple[str, ...] = ()


class Setup:
    """How a model's training data was prepared and loaded. Get one as `loader.setup`.

    Save it beside the model. `convert(like=)` then prepares new files in the same way, and
    `predict(setup=)` feeds them to the model as in training. It holds no path and no case's name.

    Example:
        >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), normalize="zscore")
        >>> loader.setup.size
        (16, 16, 16)
    """

    def __init__(self, preparation: StoreSpec, samples: Samples) -> None:
        self._preparation, self._samples = preparation, samples

    @property
    def size(self) -> Patch:
        """The size of the training windows. None stands for the whole of an axis."""
        return self._samples.size

    @property
    def normalize(self) -> Normalize | None:
        """The training's normaliser."""
        return self._samples.normalize

    @property
    def keypoints(self) -> tuple[str, ...]:
        """The names of the training's keypoints, in the order that a batch has them."""
        return self._samples.keypoints

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the setup as JSON.

        Args:
            path: The file, whose name ends in `.json`. Its folder is made if need be.

        Example:
            >>> chunkify.Loader("ct.zarr", chunkify.RandomWindows(8)).setup.save("model/setup.json")
        """
        if not os.fspath(path).lower().endswith(".json"):
            raise UsageError(f"A setup is JSON, so its name must end in .json, unlike {path}.")
        with replacing(Path(output_path(path)).resolve()) as draft:
            draft.write_text(json.dumps(self._to_json(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Setup:
        """Read what `save` wrote.

        Args:
            path: The file.

        Example:
            >>> chunkify.Loader("ct.zarr", chunkify.RandomWindows(8)).setup.save("setup.json")
            >>> chunkify.Setup.load("setup.json")
            <Setup: windows of 16 x 16 x 16 of image, label>
        """
        with one_run():
            preparation, samples = read_setup(given_name(path))
        try:
            return cls(preparation, _samples_from_json(samples))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise no_setup(given_name(path)) from None

    def loader_options(self, store: Store | str | os.PathLike[str]) -> dict[str, Any]:
        """Return the arguments with which a loader gives a store's samples as in training.

        Args:
            store: A store, a view of one, or a path. One that was prepared differently is refused.

        Example:
            >>> setup = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), normalize="ct").setup
            >>> new = chunkify.convert("images", "new.zarr", like=setup)
            >>> windows = chunkify.GridWindows(size=setup.size)
            >>> loader = chunkify.Loader(new, windows, **setup.loader_options(new))
            >>> loader.normalize == setup.normalize
            True
        """
        view = as_view(store)
        samples = self._samples
        roles = self._preparation.roles
        images = [name for name in samples.fields if roles[name] is IMAGE]
        names = matched_images(view, self._preparation, images, samples.normalize is None)
        found = {spec.name: spec.role for spec in view.index.schema.fields}
        answers = [
            key for key in samples.fields if key not in images and found.get(key) is roles[key]
        ]
        has_label = any(roles[name].holds_classes for name in answers)
        maps = {name: samples.label_map[name] for name in answers if name in samples.label_map}
        return {
            "fields": [*names.values(), *answers],
            "normalize": samples.normalize and samples.normalize._renamed(names),
            "image_fill": float(samples.image_fill),
            "label_fill": samples.label_fill,
            "label_map": maps or None,
            "regions": samples.regions if samples.regions and has_label else None,
            "as_2d": samples.as_2d,
            "channels_last": samples.channels_last,
            "times": samples.times,
        }

    @property
    def _legend(self) -> Legend:
        """The legend of the key that the model learnt."""
        samples = self._samples
        return self._preparation.legends.get(samples.answer, Legend(samples.answer_classes))

    def _to_json(self) -> dict[str, Any]:
        samples = msgspec.json.encode(self._samples, enc_hook=Normalize._to_json)
        preparation = self._preparation.to_json()
        return {
            SETUP_KEY: SETUP_VERSION,
            "samples": json.loads(samples),
            "preparation": preparation,
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setup) and self._to_json() == other._to_json()

    def __hash__(self) -> int:
        return hash(self._preparation.model_digest)

    def __repr__(self) -> str:
        return f"<Setup: windows of {format_shape(self.size)} of {', '.join(self._samples.fields)}>"


def setup_of(pipeline: SamplePipeline) -> Setup:
    index, spec, options = pipeline.view.index, pipeline.spec, pipeline.options
    preparation = spec_for_others(index)
    words = _anonymous_vocabularies(index, preparation, pipeline.vocabulary)
    answer, classes = _answer(pipeline, words)
    first_label = next(iter(spec.labels.values()), None)
    times = options.times
    samples = Samples(
        size=pipeline.bound.patch,
        fields=tuple(name for name in spec.outputs if name in preparation.fields),
        normalize=spec.normalize,
        image_fill=repr(float(options.image_fill)),
        label_fill=None if options.label_fill is None else int(options.label_fill),
        label_map={
            name: {int(old): int(new) for old, new in label.class_map.items()}
            for name, label in spec.labels.items()
            if label.class_map
        },
        regions={str(k): v for k, v in first_label.regions.items()} if first_label else {},
        as_2d=bool(options.as_2d),
        channels_last=bool(options.channels_last),
        answer=answer,
        answer_classes=classes,
        swap=[(int(first), int(second)) for first, second in spec.swaps.get(answer, ())],
        flipped_axes=_flipped_axes(pipeline),
        keypoints=tuple(index.schema.keypoints),
        times=times and Times(int(times.count), times.pick, lead=times.lead and int(times.lead)),
    )
    return Setup(replace(preparation, vocabularies=words), samples)


def _samples_from_json(data: Any) -> Samples:
    def decode_normalize(_: type, normalize: Any) -> Normalize:
        return Normalize._from_json(normalize)

    return msgspec.convert(data, Samples, str_keys=True, dec_hook=decode_normalize)


def _flipped_axes(pipeline: SamplePipeline) -> list[int]:
    """Return the array axes that any `Flip` of the training mirrors."""
    world_axes = list(map(abs, pipeline.view.index.grid(pipeline.view.cases[0]).directions))
    axes: set[int] = set()
    for flip in (step for step in pipeline.options.augment or () if isinstance(step, Flip)):
        body_axes = [world_axes.index(world + 1) for world in flip._body_axes]
        axes.update(body_axes or map(int, flip._axes(len(world_axes))))
    return sorted(axes)


def _answer(
    pipeline: SamplePipeline, words: dict[str, tuple[str, ...]]
) -> tuple[str, dict[int, str]]:
    """Return the key that a model most likely learns, and its classes if it is no label."""
    bound, labels = pipeline.bound, pipeline.spec.labels
    if bound.has_target:
        return bound.target_label or "target", dict(bound.target_classes or {})
    if labels:
        changed = (name for name, label in labels.items() if label.regions or label.is_renumbered)
        return next(changed, next(iter(labels))), {}
    texts = [name for name in pipeline.spec.attrs if name in words]
    return (texts[0], dict(enumerate(words[texts[0]]))) if len(texts) == 1 else ("", {})


def _anonymous_vocabularies(
    index: Index, spec: StoreSpec, loaded: dict[str, list[str]]
) -> dict[str, tuple[str, ...]]:
    """Return the attrs' vocabularies, without those that may reveal a case, a patient or a path."""
    rows = map(index.attrs, range(len(index))) if spec.vocabularies else ()
    filled = Counter(name for row in rows for name, cell in row.items() if cell is not None)
    all_names = "\n".join(index.names)

    def is_anonymous(name: str, words: tuple[str, ...]) -> bool:
        if any(word in index.numbers or _PATH.search(word) for word in words):
            return False
        is_in_names = (len(word) > 2 and word in all_names for word in words)
        return name in loaded or (len(words) < filled[name] and not any(is_in_names))

    return {name: words for name, words in spec.vocabularies.items() if is_anonymous(name, words)}
