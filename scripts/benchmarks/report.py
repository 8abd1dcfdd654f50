"""Write the results into docs/performance.md, between its markers, and draw the chart."""

import re
from pathlib import Path

from benchmarks.peers import COMPRESSED
from benchmarks.turns import AVX2, OURS, TWO_THREADS
from chunkify.geometry.boxes import format_shape
from chunkify.runtime.sizes import format_size

DOCS = Path(__file__).resolve().parents[2] / "docs"


def _table(header: list, rows: list[list]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _augmented(results: dict) -> str:
    rows = []
    for title, times in results.items():
        ours, avx2 = (times[name]["processor"] for name in (OURS, AVX2))
        threads = times[OURS]["clock"] / times[TWO_THREADS]["clock"]
        for peer in (name for name in times if not name.startswith(OURS)):
            theirs = times[peer]["processor"]
            figures = (
                f"{ours:.3g}",
                f"**{theirs / ours:.1f}**",
                f"{avx2:.3g}",
                f"{theirs / avx2:.1f}",
            )
            rows.append([title, peer, f"{theirs:.3g}", *figures, f"{threads:.2f}"])
    header = ["Job", "Peer", "Its ms", "`PatchLoader`", "Ratio", "With AVX2", "Ratio"]
    return _table([*header, "Two threads ÷ one"], rows)


def _options(results: dict) -> str:
    plain = results["none"]["processor"]
    rows = [
        [name, f"{times['processor']:.3g}", f"{times['processor'] / plain:.2f}"]
        for name, times in results.items()
    ]
    return _table(["Option", "ms a sample", "÷ none"], rows)


def _dates(results: dict) -> str:
    plain = next(iter(results.values()))["processor"]
    rows = [
        [name, f"{times['processor']:.3g}", f"{times['processor'] / plain:.2f}"]
        for name, times in results.items()
    ]
    return _table(["A sample of", "ms", "÷ plain channels"], rows)


def _series_growth(results: dict) -> str:
    rows = [[name, *(f"{seconds:.1f} s" for seconds in pair)] for name, pair in results.items()]
    return _table(["Source", "Converting", "Adding one date or scene"], rows)


def _jpeg_room(results: dict) -> str:
    rows = [
        [
            f"{count:,}",
            f"`{codec}`",
            f"{result['size'] / result['sources']:.2f}",
            result["entries"],
            f"{result['seconds']:.1f} s, {format_size(result['peak'])}",
            format_size(result["loading"]),
        ]
        for (count, codec), result in results.items()
    ]
    header = ["Pictures", "Codec", "Store ÷ JPEGs", "Files and folders", "Converting"]
    return _table([*header, "Memory while loading"], rows)


def _trainer(results: dict) -> str:
    rows = []
    for job, result in results.items():
        alone, inside, files, store = result.values()
        times = f"{alone:.3g}", f"{inside:.3g}", f"{inside / alone:.2f}"
        rows.append([job, *times, format_size(files), format_size(store)])
    header = ["Job", "`PatchLoader`, ms", "In the trainer, ms", "Ratio"]
    return _table([*header, "nnU-Net's files", "Extra disk"], rows)


def _starting(results: dict) -> str:
    first, later = results["first"], results["later"]
    row = [f"{first:.1f} s", f"{later:.1f} s", f"{first / later:.1f}"]
    return _table(["The first time", "Later", "Ratio"], [row])


def _resampling(results: dict) -> str:
    rows = [
        [method, f"{theirs:.2f} s", f"{ours:.2f} s", f"{ours / theirs:.2f}"]
        for method, (theirs, ours) in ((key, own.values()) for key, own in results.items())
    ]
    return _table(["Method", "`SimpleITK.Resample`", "All of `convert`", "Ratio"], rows)


def _accuracy(results: dict) -> str:
    rows = [
        [arm, *(f"{dice:.3f}" for dice in (*scores, sum(scores) / len(scores)))]
        for arm, scores in results.items()
    ]
    seeds = [f"Seed {seed}" for seed in range(len(rows[0]) - 2)]
    return _table(["Validation Dice", *seeds, "Mean"], rows)


def _warm(results: dict) -> str:
    jobs = list(results.values())
    names = list(dict.fromkeys(name for job in jobs for name in job["rates"]))
    rates = [[name, *(_number(job["rates"].get(name)) for job in jobs)] for name in names]
    ratios = {
        "**`PatchLoader` ÷ tuned blosc2**": lambda r, _: r["PatchLoader"] / r["tuned blosc2"],
        "**`PatchLoader` ÷ tuned RAM**": lambda r, _: r["PatchLoader"] / r["tuned RAM"],
        "`PatchLoader` ÷ the fastest compressed peer in a `DataLoader`": lambda r, _: (
            r["PatchLoader"] / max(r[n] for n in COMPRESSED)
        ),
        "`PatchLoader` ÷ RAM in a `DataLoader`": lambda r, _: r["PatchLoader"] / r["RAM"],
        "`PatchDataset` ÷ the fastest compressed peer in a `DataLoader`": lambda r, _: (
            r["PatchDataset"] / max(r[n] for n in COMPRESSED)
        ),
        "`PatchDataset` ÷ RAM in a `DataLoader`": lambda r, _: r["PatchDataset"] / r["RAM"],
        "two threads ÷ one": lambda r, _: r["PatchLoader"] / r["PatchLoader, one thread"],
        "size ÷ blosc2's": lambda _, s: s["chunkify"] / s["blosc2"],
    }
    rows = [
        [name, *(f"{ratio(job['rates'], job['sizes']):.2f}" for job in jobs)]
        for name, ratio in ratios.items()
    ]
    sizes = [
        [name, *(format_size(job["sizes"][name]) for job in jobs)] for name in jobs[0]["sizes"]
    ]
    sizes.append(["chunkify's chunks", *(format_shape(job["chunks"]) for job in jobs)])
    titled = (("Samples/s", rates), ("Ratios", rows), ("On disk", sizes))
    return "\n\n".join(_table([title, *results], body) for title, body in titled)


def _cold(results: dict) -> str:
    rows = [
        [name, *(_number(job[name]) for job in results.values())]
        for name in ("blosc2", "PatchLoader")
    ]
    rows.append(
        ["ratio", *(f"{job['PatchLoader'] / job['blosc2']:.2f}" for job in results.values())]
    )
    return _table(["Samples/s", *results], rows)


def _conversion(results: dict) -> str:
    times = [
        [
            name,
            f"{seconds['plain']:.1f} s",
            f"{seconds['chunkify']:.1f} s",
            f"{seconds['plain'] / seconds['chunkify']:.2f}",
        ]
        for name, seconds in ((name, results[name]) for name in ("volumes", "layers"))
    ]
    sizes, rates = results["codecs"]["sizes"], results["codecs"]["rates"]
    codecs = [
        [f"`{name}`", f"{sizes[name] / sizes['sources']:.2f}", _number(rates[name])]
        for name in rates
    ]
    start = [["`chunkify --help`", f"{results['start']['help']:.2f} s"]]
    start.append(
        [
            "from `open` to the first batch, with the kernel cached",
            f"{results['start']['first batch']:.2f} s",
        ]
    )
    return "\n\n".join(
        (
            _table(["Conversion", "Plain script", "chunkify", "Ratio"], times),
            _table(["Codec, on volumes64", "Size ÷ gzip NRRD", "Samples/s"], codecs),
            _table(["Starting", "Time"], start),
        )
    )


def _encoder(results: dict) -> str:
    rows = [
        [title, *(f"{ratios[key]:.2f}" for ratios in results.values())]
        for key, title in (("speed", "Samples/s"), ("size", "Size"))
    ]
    return _table(["Ours ÷ the LZ4 library's", *results], rows)


def _remote(results: dict) -> str:
    rates = [[name, _number(value)] for name, value in results["rates"].items()]
    firsts = [[name, f"{value:.2f} s"] for name, value in results["first batch"].items()]
    cache = [
        [
            name,
            f"{result['filling']:.1f} s",
            result["requests"],
            f"{result['cached'] / result['local']:.2f}",
        ]
        for name, result in results["cache"].items()
    ]
    return "\n\n".join(
        (
            _table(["Without a cache", "Samples/s"], rates),
            _table(["Windows on 400 small cases", "From `open` to the first batch"], firsts),
            _table(["With a cache", "First epoch", "Later requests", "Later speed ÷ local"], cache),
        )
    )


def _sweep(results: dict) -> str:
    rows = []
    for patch, result in results.items():
        best = max(result["rates"], key=result["rates"].get)
        rows.append(
            [
                patch,
                format_shape(result["chunks"]),
                best,
                f"{result['rates']['planner'] / result['rates'][best]:.2f}",
            ]
        )
    return _table(["Patch", "Planner's chunks", "Fastest", "Planner ÷ fastest"], rows)


def _training(results: dict) -> str:
    jobs = {name: result for name, result in results.items() if name != "blanked rows"}
    titles = {
        "sources": "reopened sources, 2 workers",
        "chunkify": "`PatchLoader`",
        "holding the GIL": "`PatchLoader`, with a step that holds the GIL",
        "no loader": "that step with no loader, which shows the noise",
    }
    rows = [
        [title, *(f"{result[key]:.1%}" for result in jobs.values())]
        for key, title in titles.items()
    ]
    gil = [
        [
            "`PatchLoader`",
            *(f"{result['one thread'] / result['without kernel']:.1%}" for result in jobs.values()),
        ]
    ]
    blanked = results["blanked rows"]
    batches = [
        [name, f"{56_000 / value:.0f} ms", f"{value / blanked['NumPy']:.2f}"]
        for name, value in blanked.items()
    ]
    return "\n\n".join(
        (
            _table(["Time lost to loading", *jobs], rows),
            _table(["Loading time under the GIL", *jobs], gil),
            _table(["Blanked rows", "One batch", "Speed ÷ NumPy's"], batches),
        )
    )


def _prediction(results: dict) -> str:
    rows = []
    for title, result in results.items():
        cells = [f"{seconds:.1f} s, {format_size(peak)}" for seconds, peak in result.values()]
        ratios = [
            f"{b / a:.1f}" for a, b in zip(result["ours"], result.get("monai", ()), strict=False)
        ]
        rows.append([title, *cells, *ratios, "", "", ""][:5])
    return _table(["Case", "`predict`", "MONAI", "Its time ÷ ours", "Its memory ÷ ours"], rows)


def _large(results: dict) -> str:
    rows = [
        [
            name,
            result["workers"],
            f"{result['seconds']:.1f} s",
            format_size(result["peak"]),
            format_size(result["size"]),
            f"{result['files']:,}",
        ]
        for name, result in results.items()
    ]
    text = _table(["Source", "Workers", "Time", "Peak memory, all workers", "Store", "Files"], rows)
    for result in results.values():
        if "read rate" in result:
            text += (
                f"\n\nThe last store reads at {result['read rate']:,.0f} samples/s, "
                f"in a process that peaks at {format_size(result['read peak'])}."
            )
        if "open seconds" in result:
            text += (
                f"\n\nThe last store opens in {result['open seconds']:.2f} s, imports included, "
                f"and pickles in {result['pickle bytes']} bytes."
            )
    return text


def _chart(results: dict) -> None:
    import matplotlib.figure

    titles = {
        "brats": "Four MRI channels, 128³",
        "totalseg": "CT with many classes, 128³",
        "aniso": "Thick CT, 28 x 256 x 256",
        "slices": "CT slices, 512²",
    }
    figure = matplotlib.figure.Figure((10, 2.4), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(titles)), titles, strict=True):
        rates = {
            "chunkify" if name == OURS else name.replace(", ", ",\n"): 1000 / times["processor"]
            for name, times in results[job].items()
            if name not in (AVX2, TWO_THREADS)
        }
        colours = ["#a3abb8"] * (len(rates) - 1) + ["#1f6fde"]
        drawn = axes.bar(list(rates), list(rates.values()), color=colours)
        axes.bar_label(drawn, list(map(_number, rates.values())), padding=2, fontsize=9)
        axes.set_title(titles[job], fontsize=9)
        axes.set(yticks=[], ylim=(0, max(rates.values()) * 1.2))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(length=0, labelsize=8)
    figure.supxlabel("Augmented samples per second on one core, from compressed files", fontsize=10)
    figure.savefig(DOCS / "speed.png", dpi=130)


def write(section: str, results: dict) -> None:
    writers = {
        "realistic": _augmented,
        "options": _options,
        "jpeg_speed": _augmented,
        "jpeg_room": _jpeg_room,
        "dates": _dates,
        "series_growth": _series_growth,
        "trainer": _trainer,
        "trainer_accuracy": _accuracy,
        "starting": _starting,
        "resampling": _resampling,
        "augmented": _augmented,
        "accuracy": _accuracy,
        "warm": _warm,
        "cold": _cold,
        "conversion": _conversion,
        "encoder": _encoder,
        "remote": _remote,
        "prediction": _prediction,
        "sweep": _sweep,
        "training": _training,
    }
    text = writers.get(section, _large)(results)
    page = DOCS / "performance.md"
    print(text, flush=True)
    marked = re.compile(f"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        marked.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text("utf-8")), "utf-8"
    )
    if section == "realistic":
        _chart(results)
