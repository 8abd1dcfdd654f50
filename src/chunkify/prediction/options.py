"""The arguments that all ways of predicting share, completed from a setup."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import UsageError, check_choice, shown
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.mismatches import matched_images
from chunkify.loading.normalize import Normalizing
from chunkify.loading.setup import Setup
from chunkify.loading.transforms import Transform
from chunkify.prediction.models import Function
from chunkify.sampling.windows import Size
from chunkify.spec.dates import Times
from chunkify.spec.roles import IMAGE, TARGET
from chunkify.store.view import View

GivenSetup = Setup | str | os.PathLike[str] | None
Mirror = bool | int | Sequence[int]
Step = int | Sequence[int | None]
Swap = Sequence[tuple[int | str, int | str]] | Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """The arguments of `predict` and `predictions`.

    `completed` fills those that are None from the setup, except for `label_map` and `swap`, which
    `answer_of` resolves.
    """

    setup: Any
    normalize: Normalizing
    overlap: float | Sequence[float]
    size: Size
    step: Step
    batch_size: int | None
    activation: str | Function | None
    classes: bool
    threshold: float | None
    label_map: LabelMap | None
    fields: str | Sequence[str] | None
    times: Times | None
    image_fill: float | None
    channels_last: bool | None
    mirror: Mirror
    swap: Swap | None
    regions: Regions | None
    as_2d: bool | None
    covers: str | None
    transform: Transform | None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        """Pick the options from a function's `locals()`, check them, and load a setup's file."""
        options = cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})
        options._check()
        if isinstance(options.setup, str | os.PathLike):
            return replace(options, setup=Setup.load(options.setup))
        return options

    def completed(self, view: View) -> "Options":
        """Check that the store was prepared as the setup says, and take missing options from it."""
        given = [self.fields] if isinstance(self.fields, str) else list(self.fields or ())
        if self.setup is None:
            images = [spec.name for spec in view.index.schema.images]
            return replace(self, fields=_checked_inputs(view, given or images))
        trained, samples = self.setup._preparation, self.setup._samples
        images = [name for name in given or samples.fields if trained.roles.get(name) is IMAGE]
        is_raw = self.normalize is None and samples.normalize is None
        names = matched_images(view, trained, images, is_raw)
        from_setup: dict[str, Any] = {
            "normalize": samples.normalize and samples.normalize._renamed(names),
            "size": samples.size,
            "image_fill": float(samples.image_fill),
            "channels_last": samples.channels_last,
            "regions": samples.regions,
            "as_2d": samples.as_2d,
            "times": samples.times,
        }
        taken = {key: value for key, value in from_setup.items() if getattr(self, key) is None}
        inputs = [names.get(name, name) for name in given or images]
        return replace(self, **taken, fields=_checked_inputs(view, inputs))

    def fixed_times(self, keeps_lead: bool) -> Times | None:
        """Return dates that are the same for all windows, unless they are the clearest.

        With the lead kept, they end early enough for the case to have the target.
        """
        if not isinstance(times := self.times, Times):
            return times
        if keeps_lead and times.lead is not None and times.pick == "clearest":
            raise UsageError(
                "With the clearest dates and a lead, each window has a target of another date. "
                "Give times= with another pick."
            )
        pick = "even" if times.pick == "random" else times.pick
        return replace(times, pick=pick, lead=times.lead if keeps_lead else None)

    def _check(self) -> None:
        if not isinstance(self.setup, Setup | str | os.PathLike | None):
            raise UsageError(
                f"setup cannot be {shown(self.setup)}. Give loader.setup, or its file."
            )
        normalize, size = self.normalize, self.batch_size
        methods = normalize.values() if isinstance(normalize, Mapping) else [normalize]
        if any(method in ("zscore", "ct", "percentile") for method in methods):
            raise UsageError(
                f"normalize={normalize!r} would use this store's statistics, which the model never "
                "saw. Give the training loader's .setup as setup=, or its .normalize."
            )
        if size and not (isinstance(size, int | np.integer) and size > 0):
            raise UsageError(f"batch_size cannot be {shown(size)}. Give a whole number from 1.")
        check_choice("covers", self.covers or "window", ("window", "middle"))
        if not callable(self.activation):
            check_choice("activation", self.activation or "softmax", ("softmax", "sigmoid"))


def _checked_inputs(view: View, names: list[str]) -> list[str]:
    index = view.index
    if not names:
        raise UsageError(
            f"{index.storage.url} has no image to predict from. Name the inputs with fields=."
        )
    for name in names:
        if index.schema.fields[index.field_number(name)].role == TARGET:
            raise UsageError(f"{name!r} is a target, and so no input. Leave it out of fields=.")
    return names
