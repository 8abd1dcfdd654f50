"""Draw samples as a sheet of cards, with their labels and keypoints over them."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from chunkify.geometry.grids import Grid

Colour = tuple[int, ...]
_PANEL = 232
_GAP = 8
_LINE = 17
SCENE_EDGE = 960
PAPER = 22, 24, 28
_INK = 235, 235, 235
_DIM = 150, 156, 166
INVALID = 70, 30, 90
_COLOURS = [
    (255, 70, 70),
    (60, 220, 90),
    (70, 150, 255),
    (255, 215, 40),
    (240, 90, 240),
    (40, 225, 225),
    (255, 150, 40),
]
_NEAR = 1.5  # A keypoint within this many slices is drawn filled.
_PLANES = {
    "S": "axial",
    "I": "axial",
    "A": "coronal",
    "P": "coronal",
    "L": "sagittal",
    "R": "sagittal",
}


@dataclass(frozen=True)
class Picture:
    """A window or a slice of one: `(*size, 3)` colours, and what is drawn over them."""

    colours: np.ndarray
    classes: np.ndarray | None
    points: np.ndarray
    """`(keypoints, axes)`. In a slice, the first column is the distance from it."""


@dataclass(frozen=True)
class Scene:
    title: str
    picture: Picture
    spacing: Sequence[float]
    outlines: dict[int, np.ndarray]
    """Each window's corners, by its number, as fractions of the height and width."""


@dataclass(frozen=True)
class _Panel:
    picture: Picture
    spacing: Sequence[float]
    """The height and the width of a pixel."""
    title: str = ""


def colour(number: int) -> Colour:
    if number < len(_COLOURS):
        return _COLOURS[number]
    return tuple(
        int(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.5 + number % 3 / 4, 1)
    )


class Stretch:
    """Maps values to colours, in the same way for every window of a sheet.

    `sample` is `(channels, n)` valid values. Without limits, each channel goes from its 1st to its
    99th percentile. The channels of a photograph share those ends, so that grey stays grey.
    """

    def __init__(
        self, sample: np.ndarray, limits: tuple[float, float] | None, is_photo: bool = False
    ) -> None:
        has_values = sample.size > 0
        if is_photo and has_values and not limits:
            limits = tuple(np.percentile(sample, (1, 99)))
        self._ends = [
            limits or (np.percentile(channel, (1, 99)) if has_values else (0, 1))
            for channel in sample
        ]
        is_equalised = len(sample) == 1 and has_values and not limits
        self._shades = np.sort(self._shade(sample[0], 0)) if is_equalised else None

    def __call__(self, values: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return the colours as `(*size, 3)` bytes."""
        colours = np.empty((*valid.shape, 3), np.uint8)
        for at in range(3):
            channel = at % len(values)
            shade = self._shade(np.where(valid, values[channel], 0), channel)
            if self._shades is not None:  # Equalise by half, to give a CT's soft tissue contrast.
                top = max(1, int(np.searchsorted(self._shades, 1)))
                shade = (shade + np.searchsorted(self._shades, shade) / top) / 2
            colours[..., at] = shade * 255
        colours[~valid] = INVALID
        return colours

    def _shade(self, values: np.ndarray, channel: int) -> np.ndarray:
        low, high = self._ends[channel]
        return np.clip((values.astype(float) - low) / ((high - low) or 1), 0, 1)


def _flat_panels(window: Picture, grid: Grid) -> list[_Panel]:
    extra = (None,) * (2 - grid.ndim)
    spacing = (1.0, *grid.spacing)[-2:]
    colours = window.colours[extra]
    points = np.pad(window.points, ((0, 0), (3 - grid.ndim, 0)))
    if not grid.has_spacing:  # Square pixels, as the model sees them; but rows are made legible.
        spacing = max(1.0, colours.shape[1] / colours.shape[0] / 2), 1.0
    plain = Picture(colours, None, points)
    if window.classes is None:
        return [_Panel(plain, spacing)]
    labelled = replace(plain, classes=window.classes[extra])
    return [_Panel(replace(plain, points=points[:0]), spacing), _Panel(labelled, spacing)]


def _slice_panels(window: Picture, grid: Grid, drawn: Sequence[int]) -> list[_Panel]:
    """Cut three slices through the labelled voxel, or else keypoint, nearest to the middle."""
    shape = np.array(window.colours.shape[:3])
    marked = np.rint(window.points)
    marked = marked[((marked >= 0) & (marked < shape)).all(axis=1)].astype(int)
    if window.classes is not None and np.isin(window.classes, drawn).any():
        marked = np.argwhere(np.isin(window.classes, drawn))
    centre = marked[np.abs(marked - shape // 2).sum(axis=1).argmin()] if len(marked) else shape // 2
    letters = grid.orientation[::-1]
    panels = []
    for axis in range(3):
        rest = [other for other in range(3) if other != axis]
        # As radiologists look at it: head and front up, the patient's left on the right.
        rest.sort(key=lambda other: "SIAPLR".index(letters[other]) if letters else other)
        steps = [-1 if letters and letters[other] in "SAR" else 1 for other in rest]
        order = [axis, *rest]
        cut = centre[axis], *(slice(None, None, step) for step in steps)
        origin = centre[axis], *np.where(np.less(steps, 0), shape[rest] - 1, 0)
        picture = Picture(
            window.colours.transpose(*order, 3)[cut],
            None if window.classes is None else window.classes.transpose(order)[cut],
            (window.points[:, order] - origin) * (1, *steps),
        )
        title = f"{_PLANES[letters[axis]] + ', ' if letters else ''}{'zyx'[axis]} = {centre[axis]}"
        panels.append(_Panel(picture, [grid.spacing[n] for n in rest], title))
    return panels


def _draw_panel(panel: _Panel, palette: dict[int, Colour], edge: int = _PANEL) -> Image.Image:
    """Draw a panel at its true aspect ratio, as large as fits. Only a sliver is widened."""
    view = panel.picture
    shape = np.array(panel.picture.colours.shape[:2])
    lengths = shape * panel.spacing
    pixels = np.maximum(np.rint(lengths / lengths.max() * edge), edge // 10).astype(int)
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
            in_class = classes == number
            picture[in_class] += (palette[number] - picture[in_class]) * opacity[in_class]
    image = Image.fromarray(picture.astype(np.uint8))
    draw = ImageDraw.Draw(image)
    places = (view.points[:, 1:] + 0.5) * pixels / shape - 0.5
    for number in np.flatnonzero((np.abs(places) < 2 * edge).all(axis=1)).tolist():
        y, x = places[number]
        tint = colour(number)
        fill, outline = (tint, (0, 0, 0)) if abs(view.points[number, 0]) < _NEAR else (None, tint)
        draw.ellipse((x - 3, y - 3, x + 3, y + 3), fill, outline)
    return image


def card(
    window: Picture, grid: Grid, palette: dict[int, Colour], name: str, detail: str
) -> tuple[Image.Image, set[int]]:
    """Draw one sample's panels and two lines of text. Also return the classes that they show."""
    is_flat = grid.ndim < 3
    panels = _flat_panels(window, grid) if is_flat else _slice_panels(window, grid, list(palette))
    image = Image.new("RGB", (len(panels) * (_PANEL + 2), _PANEL + 2 * _LINE + 4), PAPER)
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    for at, panel in enumerate(panels):
        tile = _draw_panel(panel, palette)
        left = at * (_PANEL + 2)
        draw.rectangle((left, 0, left + _PANEL - 1, _PANEL - 1), (0, 0, 0))
        image.paste(tile, (left + (_PANEL - tile.width) // 2, (_PANEL - tile.height) // 2))
        draw.text((left + 4, 2), panel.title, _INK, font, stroke_width=2, stroke_fill=(0, 0, 0))
    draw.text((0, _PANEL + 2), name, _INK, font)
    draw.text((0, _PANEL + 2 + _LINE), detail, _DIM, font)
    shown = (panel.picture.classes for panel in panels if panel.picture.classes is not None)
    return image, {number for classes in shown for number in np.unique(classes).tolist()}


def with_scenes(
    page: Image.Image, scenes: Sequence[Scene], palette: dict[int, Colour]
) -> Image.Image:
    """Return the page with each whole case below it, and the outlines of its windows."""
    columns = min(2, len(scenes))
    font = ImageFont.load_default(14)
    edge = min(page.width // columns - 2 * _GAP, SCENE_EDGE)
    images = [_draw_panel(_Panel(scene.picture, scene.spacing), palette, edge) for scene in scenes]
    height = max(image.height for image in images) + _LINE + 2 * _GAP
    rows = math.ceil(len(scenes) / columns)
    longer = Image.new("RGB", (page.width, page.height + rows * height), PAPER)
    longer.paste(page)
    for at, (scene, image) in enumerate(zip(scenes, images, strict=True)):
        draw = ImageDraw.Draw(image)
        for number, outline in scene.outlines.items():
            points = [(x * image.width, y * image.height) for y, x in outline.tolist()]
            draw.line([*points, points[0]], _INK, 2)
            place = min(x for x, _ in points) + 4, min(y for _, y in points) + 2
            draw.text(place, str(number), _INK, font, stroke_width=2, stroke_fill=(0, 0, 0))
        x, y = _GAP + at % columns * (edge + 2 * _GAP), page.height + at // columns * height
        ImageDraw.Draw(longer).text((x, y), scene.title, _INK, font)
        longer.paste(image, (x, y + _LINE + 4))
    return longer


def sheet(cards: list[Image.Image], title: str, legend: list[tuple[Colour, str]]) -> Image.Image:
    font = ImageFont.load_default(14)
    width, height = cards[0].size
    columns = max(1, 1500 // (width + 2 * _GAP))
    total = columns * (width + 2 * _GAP)
    places = []
    x = _GAP
    y = _GAP + _LINE + 6
    for _, text in legend:
        length = int(font.getlength(text)) + 34
        x, y = (x, y) if x + length < total else (_GAP, y + _LINE + 2)
        places.append((x, y))
        x += length
    top = y + (_LINE + 2 if legend else 0) + _GAP
    page = Image.new("RGB", (total, top + math.ceil(len(cards) / columns) * (height + _GAP)), PAPER)
    draw = ImageDraw.Draw(page)
    draw.text((_GAP, _GAP), title, _INK, font)
    for (swatch, text), (x, y) in zip(legend, places, strict=True):
        draw.rectangle((x, y + 2, x + 12, y + 14), swatch)
        draw.text((x + 17, y), text, _INK, font)
    for at, image in enumerate(cards):
        page.paste(
            image, (_GAP + at % columns * (width + 2 * _GAP), top + at // columns * (height + _GAP))
        )
    return page


def class_map(label: np.ndarray) -> np.ndarray:
    """Return a label as one map. Channels count from 1, and the highest value wins."""
    if len(label) == 1:
        return label[0]
    return np.where((label > 0).any(axis=0), label.argmax(axis=0) + 1, 0)
