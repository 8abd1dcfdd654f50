"""SciPy's answer for an augmented window, from the matrix that its batch reports."""

import numpy as np
from scipy import ndimage


def places(matrix, size):
    """`(axes, *size)`: where in the case each voxel of a window is."""
    indexes = np.indices(size, float)
    moved = np.tensordot(matrix[:-1, :-1], indexes, 1)
    return moved + matrix[:-1, -1].reshape(-1, *[1] * len(size))


def is_clear(where):
    """False where two voxels are about equally near, so that rounding may choose."""
    return (np.abs(where % 1 - 0.5) > 1e-3).all(axis=0)


def nearest(plane, where, fill):
    return ndimage.map_coordinates(plane, where, order=0, mode="grid-constant", cval=fill)


def weights(plane, where):
    return ndimage.map_coordinates(plane.astype(float), where, order=1, mode="grid-constant")


def linear(plane, where, fill):
    """NaN in the plane is nodata. It and the padding get no weight."""
    valid = np.isfinite(plane)
    with np.errstate(invalid="ignore"):
        mixed = weights(np.where(valid, plane, 0), where) / weights(valid, where)
    return np.where(nearest(valid.astype(int), where, 0), mixed, fill)


def heaviest(plane, valid, where, fill):
    """The class of most weight, and where it leads clearly."""
    classes = np.unique(plane[valid])
    shares = np.stack([weights((plane == number) & valid, where) for number in classes])
    inside = nearest(valid.astype(int), where, 0).astype(bool)
    second, first = np.sort(np.concatenate([shares, 0 * shares[:1]]), axis=0)[-2:]
    return np.where(inside, classes[shares.argmax(axis=0)], fill), (first - second > 1e-3) | ~inside
