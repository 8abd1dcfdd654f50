"""Small CT-like volumes with labels, for the demo."""

from pathlib import Path

import numpy as np


def write_phantoms(folder: Path, count: int, shape: tuple[int, int, int]) -> None:
    """Write `images/NAME.nrrd`, a noisy body, and `masks/NAME_seg.nrrd`: organ 1, lesion 2."""
    import nrrd

    rng = np.random.default_rng(0)
    axes = np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) for n in shape))

    def ball(centre: np.ndarray, radii: tuple[float, ...]) -> np.ndarray:
        return np.asarray(
            sum(((a - c) / r) ** 2 for a, c, r in zip(axes, centre, radii, strict=True)) < 1
        )

    for number in range(count):
        centre = rng.uniform(-0.2, 0.2, 3)
        label = ball(centre, (0.5, 0.3, 0.4)).astype(np.uint8)
        label[ball(centre + rng.uniform(-0.1, 0.1, 3), (0.2, 0.12, 0.12))] = 2
        tissue = np.array([20, 110, 220])[label] + rng.normal(0, 15, shape)
        image = np.where(ball(np.zeros(3), (9, 0.7, 0.9)), tissue, -1000).astype(np.int16)
        header = {"space": "left-posterior-superior", "space directions": np.diag([1.0, 1.0, 2.0])}
        for path, array in (
            (f"images/ct_{number}.nrrd", image),
            (f"masks/ct_{number}_seg.nrrd", label),
        ):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            nrrd.write(
                str(folder / path), array, dict(header), compression_level=1, index_order="C"
            )
