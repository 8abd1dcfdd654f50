"""Make the `StoreSpec` of a run from its options, a data set, `--like` and the store's own."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from chunkify.conversion.find.datasets import DataSet
from chunkify.conversion.options.declarations import OPTIONS, flag
from chunkify.conversion.options.parsers import as_text
from chunkify.conversion.options.per_field import PerField
from chunkify.conversion.options.request import Request
from chunkify.conversion.resolve.like import grid_of_file, has_spec, inherited_spec
from chunkify.errors import SourceError, UsageError, listing
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.store.format.history import History, Pending
from chunkify.store.format.schema import JPEG
from chunkify.store.write.state import State


def resolve(request: Request, state: State, dataset: DataSet | None) -> StoreSpec:
    """Return the spec of a new store, or that of an existing one if the request agrees with it."""
    earlier = _earlier_run(request, state)
    if earlier is None or earlier.spec is None:
        return _new_spec(request, dataset)
    stored = earlier.spec
    if list(request.roles.items()) != list(stored.roles.items()):
        raise UsageError(
            f"{request.output} has the fields {listing(stored.fields)}, and this recipe has "
            f"{listing(request.roles)}. Use the same fields, another output, or --overwrite."
        )
    # A run with a patch states a whole recipe. Any other takes what it leaves out from the store.
    is_whole = "patch" in request.rules and not (request.like and stored.grid.frame is None)
    asked = _with_options(_blank(request) if is_whole else stored, request)
    for name, rules in stored.fields.items():
        # A field may become optional, unless stored cases would have had to list their classes.
        if rules.optional or (asked.fields[name].optional and rules.class_numbers is None):
            stored = stored.with_field(name, optional=True)
            asked = asked.with_field(name, optional=True)
    changes = list(_changes(stored, _with_ignored_class(asked, dataset)))
    if (request.like or is_whole) and not _is_same_like(earlier.like, request.like):
        changes.append(f"--like was {_shown(earlier.like)} and is {_shown(request.like)}")
    if changes:
        raise UsageError(
            f"{request.output} was made by a different recipe: {'; '.join(changes)}. Use the same "
            "options, another output, or --overwrite to start anew. Without --patch, an update "
            "takes the options that it lacks from the store."
        )
    stored = replace(stored, keypoint_array=asked.keypoint_array)
    if dataset is None:
        return stored
    is_same_set = state.base is None or set(state.base.names) <= dataset.cases.keys()
    return _with_dataset_names(stored, dataset, None if is_same_set else request.output)


def _earlier_run(request: Request, state: State) -> History | Pending | None:
    """Return the record of the run that began the store, if this run is bound by it."""
    base = state.base
    pending = state.pending
    has_begun_prediction = pending and pending.prediction and state.has_data
    if base.history.is_prediction if base else has_begun_prediction:
        raise UsageError(
            f"{request.output} holds a prediction. Choose another output, or use --overwrite."
        )
    if base:
        return base.history
    is_complete = "patch" in request.rules or request.like
    return pending if state.has_data or not is_complete else None


def _new_spec(request: Request, dataset: DataSet | None) -> StoreSpec:
    if request.like and has_spec(request.like):
        inherited = inherited_spec(request.like, request)
        spec = _with_inherited_channel_names(_with_options(inherited, request), inherited)
    elif "patch" not in request.rules:
        if request.like:
            raise UsageError(
                f"--like {request.like} is no store or setup. Check its path. "
                "If it is an image, add --patch, such as --patch 96."
            )
        raise UsageError("Give the size of a training window with --patch, such as --patch 96.")
    else:
        spec = _with_options(_blank(request), request)
        spec = spec.with_grid(follows_finest=spec.grid.spacing == "finest")
        if request.like:
            spec = spec.with_grid(
                frame=grid_of_file(request.like, next(iter(spec.fields.values())))
            )
    if spec.layout.codec == JPEG and (spec.layout.shards or IMAGE not in spec.roles.values()):
        raise UsageError(
            "--codec jpeg needs an --image, and plans its own --shards. Drop one of them."
        )
    for name, rules in spec.fields.items():
        _check_field(name, rules)
        spec = spec.with_field(name, **_reading_rules(spec, rules))
    if dataset is None:
        return spec
    return _with_dataset_names(_with_ignored_class(spec, dataset), dataset, request.like)


def _blank(request: Request) -> StoreSpec:
    return StoreSpec({name: FieldRules(role) for name, role in request.roles.items()})


def _with_options(spec: StoreSpec, request: Request) -> StoreSpec:
    """Set each rule that was given as an option."""
    for key, value in request.rules.items():
        sets = OPTIONS[key].sets or ()
        if sets == "grid":
            spec = spec.with_grid(**{key: value})
        elif sets == "layout":
            spec = replace(spec, layout=replace(spec.layout, **{key: value}))
        else:
            values = value if isinstance(value, PerField) else PerField(value)
            for name, role in request.roles.items():
                if (chosen := values.of(name, role in sets)) is not None:
                    spec = spec.with_field(name, **{key: chosen})
    arrays = request.rules.get("array", PerField()).of("keypoints", is_usual=True)
    return replace(spec, keypoint_array=arrays or spec.keypoint_array)


def _with_inherited_channel_names(spec: StoreSpec, inherited: StoreSpec) -> StoreSpec:
    """Keep the channel names of `--like` only if `--channels` gives a stand-in for each.

    They are dropped if it chooses another number of channels, or any by those names.
    """
    for name, rules in spec.fields.items():
        is_given = rules.channels != inherited.fields[name].channels
        is_other_choice = len(rules.channels) != len(rules.channel_names) or any(
            channel in rules.channel_names for channel in rules.channels
        )
        if is_given and is_other_choice:
            spec = spec.with_field(name, channel_names=())
    return spec


def _reading_rules(spec: StoreSpec, rules: FieldRules) -> dict[str, Any]:
    """Return what a field's reader must know of the patch and the grid."""
    grid = spec.grid
    patch = spec.layout.patch
    slice_spacing = rules.slice_spacing
    if slice_spacing is None and grid.spacing:
        # Resample uneven slices straight to the requested spacing, to interpolate only once. A
        # series may still be reoriented, so do that only if no other axis is to be finer.
        is_known = isinstance(grid.spacing, tuple) and grid.spacing[0] == min(grid.spacing)
        is_known &= not rules.is_inherited
        slice_spacing = float(grid.spacing[0]) if is_known else 0.0
    return {"spatial_axes": len(patch) if len(patch) > 1 else None, "slice_spacing": slice_spacing}


def _check_field(name: str, rules: FieldRules) -> None:
    is_blended = rules.interpolation not in (None, "linear", "nearest")
    if rules.is_label and (is_blended or "int" not in (rules.dtype or "int")):
        raise UsageError(f"{name} holds classes, so it takes linear or nearest, and whole numbers.")
    if rules.role is LABEL and rules.time_axis is not None:
        raise UsageError(f"--time-axis cannot apply to {name}: all dates share a label. Drop it.")
    if rules.threshold is not None and (rules.colours or not rules.is_label):
        raise UsageError(f"--threshold cannot apply to {name}: it is for a label without colours.")


def _with_ignored_class(spec: StoreSpec, dataset: DataSet | None) -> StoreSpec:
    if dataset is None or dataset.ignored is None or spec.fields["label"].nodata:
        return spec
    return spec.with_field("label", nodata=(dataset.ignored,))


def _with_dataset_names(spec: StoreSpec, dataset: DataSet, other: str | None) -> StoreSpec:
    """Add a data set's names. They must agree with those that came from the `other` store."""
    label = spec.fields["label"]
    known = label.class_names | dict.fromkeys(map(int, label.nodata), "ignore") if other else {}
    numbers = {name: number for number, name in known.items()}
    stated = dataset.classes | ({} if dataset.ignored is None else {dataset.ignored: "ignore"})
    clashes = [
        f"{name} is {number}"
        for number, name in stated.items()
        if known.get(number, name) != name or numbers.get(name, number) != number
    ]
    regions = dataset.regions.items() if other else ()
    clashes += [f"{name} is {as_text(c)}" for name, c in regions if label.regions.get(name, c) != c]
    if clashes:
        raise SourceError(
            f"In {dataset.path}, {listing(clashes)}, and {other} has the classes "
            f"{listing(f'{number} {name}' for number, name in known.items())}. Number them alike, "
            "or convert this data set into a store of its own."
        )
    spec = spec.with_field("image", names_by_position=dataset.channels)
    names, regions_before = (label.class_names, label.regions) if other else ({}, {})
    return spec.with_field(
        "label",
        class_names=names | dataset.classes,
        regions=regions_before | dataset.regions,
        region_classes=dataset.region_classes,
    )


def _changes(stored: StoreSpec, asked: StoreSpec) -> Iterator[str]:
    """Describe each option whose rule differs between two specs."""
    for key, option in OPTIONS.items():
        if option.sets is None:
            continue
        if isinstance(option.sets, str):
            pairs = [(getattr(stored, option.sets), getattr(asked, option.sets))]
        else:
            pairs = list(zip(stored.fields.values(), asked.fields.values(), strict=True))
        for before, now in pairs:
            was, wanted = getattr(before, key), getattr(now, key)
            if _comparable(key, was) != _comparable(key, wanted):
                yield f"{flag(key)} was {_shown(was)} and is {_shown(wanted)}"
                break


def _comparable(key: str, value: object) -> object:
    """Make spellings that mean the same equal, such as the sizes 8 and 8,8,8."""
    if not isinstance(value, tuple):
        return value
    return set(value) if key == "invalid" or len(set(value)) == 1 else value


def _shown(value: object) -> str:
    if value is None or value == () or isinstance(value, bool):
        return "given" if value else "not given"
    return as_text(value)


def _is_same_like(before: str | None, now: str | None) -> bool:
    """Whether `--like` is the same, or only moved. What was taken from it is kept in the store."""
    if not before or not now or "://" in before or os.path.exists(before):
        return before == now
    return os.path.basename(before) == os.path.basename(now)
