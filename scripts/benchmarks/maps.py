"""Converting chips from a server that answers 20 ms late, and burning a million polygons."""

from pathlib import Path

import numpy as np
import rasterio

from benchmarks import data
from benchmarks.converting import fresh
from benchmarks.large import timed_conversion
from benchmarks.remote import server
from benchmarks.timing import ROUNDS, warm_cache

CHIPS, POLYGONS_A_SIDE = 1000, 1000


def _chips(work: Path) -> dict:
    """Time converting chips from disk and over HTTP. They are hard links to the job's files."""
    originals = sorted(data.sources(work, "chips").glob("chip*"))
    folder = fresh(work / "linked")
    columns = [*data.BANDS, "label"]
    lines = [",".join(["case", *columns])]
    for n in range(CHIPS):
        (folder / str(n)).mkdir(parents=True)
        for name in columns:
            (folder / f"{n}/{name}.tif").hardlink_to(originals[n % len(originals)] / f"{name}.tif")
        lines.append(",".join([str(n), *(f"{n}/{name}.tif" for name in columns)]))
    (folder / "train.csv").write_text("\n".join(lines))
    flags = "--image", ",".join(data.BANDS), "--label", "label", "--patch", "all"
    rounds: dict[str, list[dict]] = {}
    with server(folder) as (url, _):
        for _ in range(ROUNDS):
            for name, root in (("from disk", folder), ("over HTTP at 20 ms", url)):
                warm_cache(folder)
                result = timed_conversion(work, "--manifest", f"{root}/train.csv", *flags)
                rounds.setdefault(f"{CHIPS:,} chips {name}", []).append(result)
    fresh(folder)
    return {
        title: sorted(runs, key=lambda run: run["seconds"])[ROUNDS // 2]
        for title, runs in rounds.items()
    }


def _polygons(work: Path) -> dict:
    import shapely
    from pyogrio import raw

    folder = fresh(work / "polygons")
    edge = 10 * POLYGONS_A_SIDE
    results = {}
    data.write_tiff(folder / "scene.tif", data.mirrored(data.band("B04"), (edge, edge)), tiled=True)
    with rasterio.open(folder / "scene.tif") as file:
        crs = file.crs.to_wkt()
        step = file.res[0]
        bounds = file.bounds
    x, y = np.indices((POLYGONS_A_SIDE,) * 2).reshape(2, -1) * 10 * step
    x, y = x + bounds.left, y + bounds.bottom
    shapes = shapely.to_wkb(shapely.box(x, y, x + 6 * step, y + 6 * step))
    for suffix in ("gpkg", "geojson"):
        path = folder / f"shapes.{suffix}"
        raw.write(str(path), shapes, [], [], geometry_type="Polygon", crs=crs)
        flags = "--image", folder / "scene.tif", "--label", path, "--patch", 256
        title = f"{len(shapes):,} polygons in `.{suffix}`, on {edge:,}², `--memory 1GB`"
        results[title] = timed_conversion(work, *flags, "--memory", "1GB")
    fresh(folder)
    return results


def maps(work: Path) -> dict:
    return _chips(work) | _polygons(work)
