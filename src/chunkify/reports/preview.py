"""A PNG sheet of windows as the model gets them, with their labels drawn over."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from chunkify.errors import UsageError, suggestion
from chunkify.geometry import Grid, format_shape
from chunkify.loading.loader import Loader
from chunkify.sampling.random import RandomWindows
from chunkify.sampling.windows import Size
from chunkify.store.store import Store, as_view

_PANEL, _GAP, _LINE = 232, 8, 17
_PAPER, _INK, _DIM, _INVALID = (22, 24, 28), (235, 235, 235), (150, 156, 166), (70, 30, 90)
_COLOURS = [
    (255, 70, 70),
    (60, 220, 90),
    (70, 150, 255),
    (255, 215, 40),
    (240, 90, 240),
    (40, 225, 225),
    (255, 150, 40),
]
_TRUE_COLOUR = ("B04", "B03", "B02")  # Of Sentinel-2.
_NO_CLASS = np.iinfo(np.int64).min
_PLANES = {
    "S": "axial",
    "I": "axial",
    "A": "coronal",
    "P": "coronal",
    "L": "sagittal",
    "R": "sagittal",
}


@dataclass(frozen=True)
class _View:
    """One panel: `(rows, columns, 3)` colours, the classes, and the length of a row and column."""

    colours: np.ndarray
    classes: np.ndarray | None
    spacing: Sequence[float]
    title: str


def preview(
    store: Store,
    count: int,
    size: Size,
    field: str | None,
    label: str | None,
    channels: Sequence[str] | None,
    seed: int,
) -> Image.Image:
    view = as_view(store)
    index = view.index
    images = [spec.name for spec in index.schema.images]
    labels = [spec.name for spec in index.schema.labels]
    field, label = field or (images or labels)[0], label or next(iter(labels), None)
    spec = index.schema.fields[index.field_number(field)]
    picked = _channels(spec.channels, channels, index.ndim)
    names, hidden, share = {}, {_NO_CLASS}, 0.0
    if label:
        label_spec = index.schema.fields[index.field_number(label)]
        names = index.classes(label_spec)
        # In a raster whose nodata marks what is unlabelled, 0 is a class like any other.
        if np.isnan(index.bands(label_spec)["nodata"]).all() or index.schema.kind != "raster":
            hidden.add(0)
        counts = index.class_counts(label_spec)
        drawn = view.contains[counts["case"]] & ~np.isin(counts["number"], list(hidden))
        share = 0.75 if drawn.any() else 0.0
    windows = RandomWindows(
        count,
        size=size,
        foreground=share,
        label=label,
        background=0 if 0 in hidden else None,
        seed=seed,
    )
    fields = list(dict.fromkeys(filter(None, (field, label))))
    [batch] = Loader(store, windows, count, fields=fields, valid=True, label_fill=_NO_CLASS)
    palette = {n: _colour(at) for at, n in enumerate(n for n in names if n not in hidden)}
    cards, seen = [], set()
    for row, name in enumerate(batch["case"]):
        classes = _class_map(batch[label][row]) if label else None
        valid = batch["valid"][row, 0]
        pixels = batch[field][row, picked]
        colours = _stretch(np.zeros_like(pixels) if spec.role.holds_classes else pixels, valid)
        views = _views(colours, classes, index.grid(index.numbers[name]), hidden)
        seen |= {
            n for own in views if own.classes is not None for n in np.unique(own.classes).tolist()
        }
        values = batch[field][row, picked][:, valid]
        detail = f"start {', '.join(map(str, batch['start'][row]))}"
        if values.size and not spec.role.holds_classes:
            detail += f"   values {values.min():.5g} to {values.max():.5g}"
        cards.append(_card(views, palette, name, detail))
    shape = format_shape(batch[field].shape[2:])
    shown = ", ".join(spec.channels[n] for n in picked)
    title = f"{store.path.rpartition('/')[2]}: {count} windows of {shape}, {field} ({shown})"
    legend = [
        (palette[n], str(n) if names[n] == str(n) else f"{n} {names[n]}")
        for n in palette
        if n in seen
    ]
    if not batch["valid"].all():
        legend.append((_INVALID, "padding or nodata"))
    return _sheet(cards, title + (f" with {label}" if label and label != field else ""), legend)


def _channels(names: Sequence[str], wanted: Sequence[str] | None, ndim: int) -> list[int]:
    if not wanted:
        first = names[: 3 if ndim == 2 and len(names) >= 3 else 1]
        wanted = _TRUE_COLOUR if set(_TRUE_COLOUR) <= set(names) else first
    for name in wanted:
        if name not in names:
            raise UsageError(f"There is no channel {name!r}. {suggestion(name, names)}")
    if len(wanted) not in (1, 3):
        raise UsageError("--channels takes one channel, or three for red, green and blue.")
    return [names.index(name) for name in wanted]


def _colour(number: int) -> tuple[int, ...]:
    if number < len(_COLOURS):
        return _COLOURS[number]
    return tuple(
        int(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.5 + number % 3 / 4, 1)
    )


def _class_map(label: np.ndarray) -> np.ndarray:
    return (
        label[0]
        if len(label) == 1
        else np.where((label > 0).any(axis=0), label.argmax(axis=0) + 1, 0)
    )


def _stretch(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Each channel from its 1st to its 99th percentile, as `(*size, 3)` bytes."""
    colours = np.empty((*valid.shape, 3), np.uint8)
    for at in range(3):
        plane = values[at % len(values)].astype(float)
        low, high = np.percentile(plane[valid], (1, 99)) if valid.any() else (0, 1)
        shade = np.clip((plane - low) / ((high - low) or 1), 0, 1)
        if len(values) == 1 and valid.any():
            # Half equalised, or air and bone flatten a CT's tissue.
            ranks = np.searchsorted(np.sort(shade[valid]), shade) / valid.sum()
            shade = (shade + ranks / max(ranks.max(), 1e-9)) / 2
        colours[..., at] = shade * 255
    colours[~valid] = _INVALID
    return colours


def _views(
    colours: np.ndarray, classes: np.ndarray | None, grid: Grid, hidden: set[int]
) -> list[_View]:
    if grid.ndim < 3:
        extra, spacing = (None,) * (2 - grid.ndim), (1.0, *grid.spacing)[-2:]
        if (
            not grid.has_spacing
        ):  # Square pixels, as the model sees them; but rows are made legible.
            rows, columns = colours[extra].shape[:2]
            spacing = max(1.0, columns / rows / 2), 1.0
        plain = _View(colours[extra], None, spacing, "")
        return (
            [plain]
            if classes is None
            else [plain, _View(colours[extra], classes[extra], spacing, "")]
        )
    centre = np.array(colours.shape[:3]) // 2
    if classes is not None and len(marked := np.argwhere(~np.isin(classes, list(hidden)))):
        # So that each slice cuts a label.
        centre = marked[np.abs(marked - centre).sum(axis=1).argmin()]
    letters, views = grid.orientation[::-1], []
    for axis in range(3):
        rest = [other for other in range(3) if other != axis]
        # As radiologists look at it: head and front up, the patient's left on the right.
        rest.sort(key=lambda other: "SIAPLR".index(letters[other]) if letters else other)
        flips = tuple(
            slice(None, None, -1 if letters and letters[other] in "SAR" else 1) for other in rest
        )
        order, cut = (axis, *rest), (centre[axis], *flips)
        title = f"{_PLANES[letters[axis]] + ', ' if letters else ''}{'zyx'[axis]} = {centre[axis]}"
        views.append(
            _View(
                colours.transpose(*order, 3)[cut],
                None if classes is None else classes.transpose(order)[cut],
                [grid.spacing[n] for n in rest],
                title,
            )
        )
    return views


def _panel(view: _View, palette: dict[int, tuple[int, ...]]) -> np.ndarray:
    """A view at its true aspect, as large as fits. Only a sliver is widened."""
    lengths = np.multiply(view.colours.shape[:2], view.spacing)
    pixels = np.maximum(np.rint(lengths / lengths.max() * _PANEL), _PANEL // 10).astype(int)
    nearest = np.ix_(
        *(
            ((np.arange(n) + 0.5) * old / n).astype(int)
            for n, old in zip(pixels, view.colours.shape, strict=False)
        )
    )
    picture = view.colours[nearest].astype(float)
    if view.classes is not None:
        classes = view.classes[nearest]
        around = np.pad(classes, 1, "edge")
        sides = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
        outline = np.any([classes != side for side in sides], axis=0)
        opacity = np.where(outline, 1.0, 0.25)[..., None]
        for number in palette.keys() & set(np.unique(classes).tolist()):
            own = classes == number
            picture[own] += (palette[number] - picture[own]) * opacity[own]
    return picture.astype(np.uint8)


def _card(
    views: list[_View], palette: dict[int, tuple[int, ...]], name: str, detail: str
) -> Image.Image:
    card = Image.new("RGB", (len(views) * (_PANEL + 2), _PANEL + 2 * _LINE + 4), _PAPER)
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(13)
    for at, view in enumerate(views):
        panel, left = Image.fromarray(_panel(view, palette)), at * (_PANEL + 2)
        draw.rectangle((left, 0, left + _PANEL - 1, _PANEL - 1), (0, 0, 0))
        card.paste(panel, (left + (_PANEL - panel.width) // 2, (_PANEL - panel.height) // 2))
        draw.text((left + 4, 2), view.title, _INK, font, stroke_width=2, stroke_fill=(0, 0, 0))
    draw.text((0, _PANEL + 2), name, _INK, font)
    draw.text((0, _PANEL + 2 + _LINE), detail, _DIM, font)
    return card


def _sheet(
    cards: list[Image.Image], title: str, legend: list[tuple[tuple[int, ...], str]]
) -> Image.Image:
    font, (width, height) = ImageFont.load_default(14), cards[0].size
    columns = max(1, 1500 // (width + 2 * _GAP))
    total, places, x, y = columns * (width + 2 * _GAP), [], _GAP, _GAP + _LINE + 6
    for _, text in legend:
        length = int(font.getlength(text)) + 34
        x, y = (x, y) if x + length < total else (_GAP, y + _LINE + 2)
        places.append((x, y))
        x += length
    top = y + (_LINE + 2 if legend else 0) + _GAP
    sheet = Image.new(
        "RGB", (total, top + math.ceil(len(cards) / columns) * (height + _GAP)), _PAPER
    )
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, _INK, font)
    for (colour, text), (x, y) in zip(legend, places, strict=True):
        draw.rectangle((x, y + 2, x + 12, y + 14), colour)
        draw.text((x + 17, y), text, _INK, font)
    for at, card in enumerate(cards):
        sheet.paste(
            card, (_GAP + at % columns * (width + 2 * _GAP), top + at // columns * (height + _GAP))
        )
    return sheet
