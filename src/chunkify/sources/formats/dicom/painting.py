"""Paint a mask's planes, from a SEG's frames or from contours."""

from collections.abc import Mapping, Sequence

import numpy as np

from chunkify.geometry.boxes import Box, box_shape
from chunkify.sources.formats.dicom.frames import Frame
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.source import Read, Slab, Workspace


def open_frames(planes: Mapping[int, Frame], values: tuple[int, int], _: Workspace) -> Read:
    def read(box: Box) -> Slab:
        out = np.zeros((1, *box_shape(box)), np.uint8)
        for z in planes.keys() & range(box[0].start, box[0].stop):
            stored = planes[z].pixels.open()(planes[z].number)[box[1], box[2], 0]
            out[0, z - box[0].start] = (stored >= values[0]) & (stored <= values[1])
        return Slab(out)

    return read


def open_contours(planes: Mapping[int, Sequence[np.ndarray]], has_rims: bool, _: Workspace) -> Read:
    """Open contours as a mask: voxel centres within an odd number are inside, making holes.

    With `has_rims`, the contours trace the centres of the outermost voxels, which are inside too.
    """
    from rasterio import Affine
    from rasterio.features import rasterize

    def read(box: Box) -> Slab:
        out = np.zeros((1, *box_shape(box)), np.uint8)
        corner = Affine.translation(box[2].start - 0.5, box[1].start - 0.5)
        for z in planes.keys() & range(box[0].start, box[0].stop):
            rings = [[*points[:, ::-1].tolist(), points[0, ::-1].tolist()] for points in planes[z]]
            if rings := [ring for ring in rings if len(ring) > 3]:
                with gdal_settings():
                    shape = {"type": "Polygon", "coordinates": rings}
                    rasterize([shape], out=out[0, z - box[0].start], transform=corner)
            for points in planes[z] if has_rims else ():
                corners = np.rint(points).astype(int) - (box[1].start, box[2].start)
                _paint_rim(out[0, z - box[0].start], corners)
        return Slab(out)

    return read


def _paint_rim(plane: np.ndarray, corners: np.ndarray) -> None:
    """Mark the pixels whose centres lie on an outline, whose corners are centres too."""
    edges = np.roll(corners, -1, axis=0) - corners
    counts = np.maximum(np.gcd(*edges.T), 1)
    along = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    steps = np.repeat(edges // counts[:, None], counts, axis=0)
    centres = np.repeat(corners, counts, axis=0) + steps * along[:, None]
    plane[*centres[((centres >= 0) & (centres < plane.shape)).all(axis=1)].T] = 1
