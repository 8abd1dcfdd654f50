"""The other ways to get the same batches, each at its best."""

import functools
import os
from pathlib import Path

import blosc2
import numpy as np
import rasterio
import SimpleITK
import torch
import zarr
from torch.utils.data import DataLoader, Dataset

from benchmarks import data
from benchmarks.data import Job
from benchmarks.timing import warm_cache

COMPRESSED = ("zarr-python", "tensorstore", "blosc2")
_ENDLESS = 1 << 30


def read_files(paths: list[Path], box: tuple[slice, ...] = ()) -> np.ndarray:
    """Open the files and read a box, or all, as `(channels, *spatial)`."""
    planes = []
    for path in paths:
        if path.suffix == ".nrrd":
            planes.append(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[box])
        elif path.suffix == ".npy":
            planes.append(np.load(path, mmap_mode="r")[box])
        else:
            with rasterio.open(path) as file:
                planes.append(file.read(1, window=tuple((p.start, p.stop) for p in box) or None))
    return np.stack(planes)


def fields_of(work: Path, job: Job) -> list[list[list[Path]]]:
    """List the files of each field of each case."""
    return [
        [images, [label]] if label else [images] for images, label in data.cases(work, job.data)
    ]


def prepare(work: Path, job: Job) -> Path:
    """Write each peer's own copy of the data."""

    def write(folder: Path) -> None:
        for peer in (*COMPRESSED, "RAM"):
            (folder / peer).mkdir(exist_ok=True)
        for case, fields in enumerate(fields_of(work, job)):
            for field, paths in enumerate(fields):
                array = read_files(paths)
                name = f"{case}-{field}"
                np.save(folder / f"RAM/{name}.npy", array)
                blosc2.asarray(
                    array,
                    urlpath=str(folder / f"blosc2/{name}"),
                    mode="w",
                    chunks=job.chunks,
                    blocks=job.blocks,
                    cparams={"codec": blosc2.Codec.LZ4},
                )
                patch = (len(array), *(max(edge, 32) for edge in job.window))
                zarr.create_array(
                    folder / f"zarr-python/{name}", data=array, chunks=patch, overwrite=True
                )
                _write_tensorstore(folder / f"tensorstore/{name}", array, job.blocks)

    return data.made(work / f"{job.name}-peers", write)


def _write_tensorstore(path: Path, array: np.ndarray, blocks: tuple[int, ...]) -> None:
    import tensorstore

    blosc = {
        "name": "blosc",
        "configuration": {"cname": "lz4", "shuffle": "shuffle", "typesize": array.itemsize},
    }
    sharding = {
        "chunk_shape": list(blocks),
        "codecs": [{"name": "bytes"}, blosc, {"name": "crc32c"}],
    }
    shard = [min(-(-n // edge), 32) * edge for n, edge in zip(array.shape, blocks, strict=True)]
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    spec = {"driver": "zarr3", "kvstore": f"file://{path}", "metadata": metadata}
    options = {"create": True, "delete_existing": True, "dtype": array.dtype, "shape": array.shape}
    tensorstore.open(spec, **options).result().write(array).result()


def _open(peer: str, path: Path, files: list[Path]):
    """Return a function that reads a box's `(channels, *size)` values with a peer."""
    if peer == "sources":
        return functools.partial(read_files, files)
    if peer == "tensorstore":
        import tensorstore

        # Room for the shards' indexes. Decoded chunks are not kept.
        context = {"cache_pool": {"total_bytes_limit": 4 << 20}}
        spec = {
            "driver": "zarr3",
            "kvstore": f"file://{path}",
            "recheck_cached_data": False,
            "context": context,
        }
        store = tensorstore.open(spec).result()
        return lambda box: store[:, *box].read().result()
    if peer == "blosc2":
        array = blosc2.open(str(path), mode="r", mmap_mode="r", dparams={"nthreads": 1})
    else:
        array = in_ram(path) if peer == "RAM" else zarr.open_array(path, mode="r")
    return lambda box: array[:, *box]


@functools.cache
def in_ram(path: Path) -> np.ndarray:
    return np.load(f"{path}.npy")


class Windows(Dataset):
    """Writes uniformly random windows into one batch array, and normalises that in place."""

    def __init__(self, work: Path, job: Job, peer: str, store) -> None:
        self.job, self.peer = job, peer
        self.folder = (
            data.sources(work, job.data) if peer == "sources" else prepare(work, job) / peer
        )
        self.files = fields_of(work, job)
        self.handles = {}
        image = next(iter(store.values()))["image"]
        self.shape = image.shape
        axes = (-1, *[1] * len(job.window))
        self.mean = image.stats.mean.astype(np.float32).reshape(axes)
        self.gain = (1 / image.stats.std).astype(np.float32).reshape(axes)
        if peer == "RAM":
            self.open_all()

    def open_all(self) -> None:
        for case in range(len(self.files)):
            self.readers(case)

    def readers(self, case: int) -> list:
        if case not in self.handles:
            fields = enumerate(self.files[case])
            self.handles[case] = [
                _open(self.peer, self.folder / f"{case}-{n}", files) for n, files in fields
            ]
        return self.handles[case]

    def __len__(self) -> int:
        return _ENDLESS

    def __getitems__(self, indexes: list[int]) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng()
        window = self.job.window
        count = len(indexes)
        arrays = {"image": np.empty((count, self.shape[0], *window), np.float32)}
        if len(self.files[0]) > 1:
            arrays["label"] = np.empty((count, 1, *window), np.uint8)
        starts = rng.integers(
            0, np.subtract(self.shape[1:], window) + 1, (count, len(window))
        ).tolist()
        for row, case in enumerate(rng.integers(0, len(self.files), count).tolist()):
            box = tuple(slice(at, at + n) for at, n in zip(starts[row], window, strict=True))
            for array, read in zip(arrays.values(), self.readers(case), strict=True):
                array[row] = read(box)
        arrays["image"] -= self.mean
        arrays["image"] *= self.gain
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def stock_loader(dataset: Windows, workers: int) -> DataLoader:
    if dataset.peer != "RAM":
        warm_cache(dataset.folder)
    if dataset.peer != "tensorstore" or not workers:  # Its handles do not survive a fork.
        dataset.open_all()
    return DataLoader(
        dataset, dataset.job.batch, num_workers=workers, collate_fn=lambda batch: batch
    )


def torchio_queue(work: Path, job: Job, workers: int):
    import torchio

    warm_cache(data.sources(work, job.data))
    subjects = [
        torchio.Subject(image=torchio.ScalarImage(images[0]), label=torchio.LabelMap(label))
        for images, label in data.cases(work, job.data)
    ]
    queue = torchio.Queue(
        torchio.SubjectsDataset(subjects * 100),
        64,
        32,
        torchio.UniformSampler(job.window),
        num_workers=workers,
    )
    for batch in torchio.SubjectsLoader(queue, batch_size=job.batch):
        yield {
            "image": batch["image"]["data"].float().sub_(1).mul_(0.5),
            "label": batch["label"]["data"],
        }


def monai_cache(work: Path, job: Job, workers: int):
    from monai import transforms
    from monai.data import DataLoader, PersistentDataset

    keys = ["image", "label"]
    steps = transforms.Compose(
        [
            transforms.Lambdad(keys, lambda path: torch.from_numpy(read_files([Path(path)]))),
            transforms.RandSpatialCropSamplesd(keys, job.window, 8),
            transforms.NormalizeIntensityd("image", 1.0, 2.0),
        ]
    )
    items = [
        {"image": os.fspath(images[0]), "label": os.fspath(label)}
        for images, label in data.cases(work, job.data)
    ]
    data.made(
        work / "monai", lambda folder: [None for _ in PersistentDataset(items, steps, folder)]
    )
    warm_cache(work / "monai")
    return DataLoader(PersistentDataset(items * 1000, steps, work / "monai"), num_workers=workers)
