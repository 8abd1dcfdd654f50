"""Time prediction from store to store with a trivial model, against MONAI's sliding window."""

import statistics
import sys
from pathlib import Path

import chunkify
from benchmarks import data
from benchmarks.converting import fresh
from benchmarks.timing import ROUNDS, warm_cache, whole_process

WINDOW = 96
_START = f"""
import sys, time, torch, chunkify, chunkify.torch
store = chunkify.open(sys.argv[1])
output = sys.argv[2]
classes, batch = int(sys.argv[3]), int(sys.argv[4])
window = ({WINDOW},) * 3
store["ct"]["image"][0, 0, 0, 0]  # Loads the kernel.
slopes = torch.linspace(-1, 1, classes).reshape(1, -1, 1, 1, 1)
kept = torch.empty(0)  # Fresh memory for each output would be most of the time.
model = lambda x: torch.mul(x, slopes, out=kept.resize_(len(x), classes, *window))
"""
_OURS = """
began = time.perf_counter()
chunkify.torch.predict(model, store, output, classes=True, quiet=True)
print(time.perf_counter() - began)
"""
_MONAI = """
import zarr
from monai.inferers import sliding_window_inference
began = time.perf_counter()
with torch.no_grad():
    image = torch.from_numpy(store["ct"]["image"][...]).float()[None]
    scores = sliding_window_inference(image, window, batch, model, 0.5, "gaussian")
    found = scores[0].max(dim=0).indices.to(torch.uint8).numpy()  # Quicker than argmax.
codec = zarr.codecs.BloscCodec(cname="lz4")
zarr.create_array(output, data=found, chunks=window, compressors=codec)
print(time.perf_counter() - began)
"""


def _store(work: Path, edge: int) -> str:
    volume = data.mirrored(data.real_ct(work), (edge,) * 3)
    path = fresh(work / "unpredicted.zarr")
    return chunkify.convert({"ct": volume}, path, patch=WINDOW, quiet=True).path


def _once(work: Path, program: str, store: str, classes: int, batch: int = 0) -> tuple[float, int]:
    warm_cache(store)
    arguments = store, fresh(work / "predicted.zarr"), classes, batch
    _, peak, printed = whole_process(sys.executable, "-c", _START + program, *arguments)
    return float(printed), peak


def _median(runs: list[tuple[float, int]]) -> list[float]:
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def prediction(work: Path) -> dict:
    """Measure time and memory. MONAI skips 100 classes on 512³, where it would need 54 GB."""
    results = {}
    for classes, edge in ((2, 512), (100, 288)):
        store = _store(work, edge)
        batch = min((1, 4), key=lambda size: _once(work, _MONAI, store, classes, size))
        rounds = [
            [_once(work, program, store, classes, batch) for program in (_OURS, _MONAI)]
            for _ in range(ROUNDS)
        ]
        ours, monai = (_median(list(runs)) for runs in zip(*rounds, strict=True))
        results[f"{classes} classes, {edge}³"] = {"ours": ours, "monai": monai}
        print(results, flush=True)
    results["100 classes, 512³"] = {"ours": _once(work, _OURS, _store(work, 512), 100)}
    return results
