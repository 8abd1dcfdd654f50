"""Write the results into docs/performance.md, between its markers, and draw the chart."""

import re
from pathlib import Path

from benchmarks.peers import COMPRESSED
from chunkify.geometry import format_shape
from chunkify.sizes import format_size

DOCS = Path(__file__).resolve().parents[2] / "docs"


def _table(header: list, rows: list[list]) -> str:
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def _warm(results: dict) -> str:
    jobs = list(results.values())
    names = list(dict.fromkeys(name for job in jobs for name in job["rates"]))
    rates = [[name, *(_number(job["rates"].get(name)) for job in jobs)] for name in names]
    ratios = {
        "`PatchLoader` ÷ the fastest compressed peer": lambda r, _: (
            r["PatchLoader"] / max(r[n] for n in COMPRESSED)
        ),
        "`PatchLoader` ÷ RAM in a `DataLoader`": lambda r, _: r["PatchLoader"] / r["RAM"],
        "`PatchDataset` ÷ the fastest compressed peer": lambda r, _: (
            r["PatchDataset"] / max(r[n] for n in COMPRESSED)
        ),
        "`PatchDataset` ÷ RAM in a `DataLoader`": lambda r, _: r["PatchDataset"] / r["RAM"],
        "two threads ÷ one": lambda r, _: r["PatchLoader"] / r["PatchLoader, one thread"],
        "size ÷ blosc2's": lambda _, s: s["chunkify"] / s["blosc2"],
    }
    rows = [
        [name, *(f"{of(job['rates'], job['sizes']):.2f}" for job in jobs)]
        for name, of in ratios.items()
    ]
    sizes = [
        [name, *(format_size(job["sizes"][name]) for job in jobs)] for name in jobs[0]["sizes"]
    ]
    sizes.append(["chunkify's chunks", *(format_shape(job["chunks"]) for job in jobs)])
    titled = (("Samples/s", rates), ("Ratios", rows), ("On disk", sizes))
    return "\n\n".join(_table([title, *results], own) for title, own in titled)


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
            f"{own['plain']:.1f} s",
            f"{own['chunkify']:.1f} s",
            f"{own['plain'] / own['chunkify']:.2f}",
        ]
        for name, own in ((name, results[name]) for name in ("volumes", "layers"))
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


def _sweep(results: dict) -> str:
    rows = []
    for patch, own in results.items():
        best = max(own["rates"], key=own["rates"].get)
        rows.append(
            [
                patch,
                format_shape(own["chunks"]),
                best,
                f"{own['rates']['planner'] / own['rates'][best]:.2f}",
            ]
        )
    return _table(["Patch", "Planner's chunks", "Fastest", "Planner ÷ fastest"], rows)


def _training(results: dict) -> str:
    jobs = {name: own for name, own in results.items() if name != "blanked rows"}
    titles = {
        "sources": "reopened sources, 2 workers",
        "chunkify": "`PatchLoader`",
        "holding the GIL": "`PatchLoader`, with a step that holds the GIL",
        "no loader": "that step with no loader, which shows the noise",
    }
    rows = [[title, *(f"{own[key]:.1%}" for own in jobs.values())] for key, title in titles.items()]
    gil = [
        [
            "`PatchLoader`",
            *(f"{own['one thread'] / own['without kernel']:.1%}" for own in jobs.values()),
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


def _large(results: dict) -> str:
    rows = [
        [
            name,
            own["workers"],
            f"{own['seconds']:.1f} s",
            format_size(own["peak"]),
            format_size(own["size"]),
            f"{own['files']:,}",
        ]
        for name, own in results.items()
    ]
    text = _table(["Source", "Workers", "Time", "Peak memory, all workers", "Store", "Files"], rows)
    for own in results.values():
        if "read rate" in own:
            text += (
                f"\n\nThe last store reads at {own['read rate']:,.0f} samples/s, "
                f"in a process that peaks at {format_size(own['read peak'])}."
            )
        if "open seconds" in own:
            text += (
                f"\n\nThe last store opens in {own['open seconds']:.2f} s, imports included, "
                f"and pickles in {own['pickle bytes']} bytes."
            )
    return text


def _chart(results: dict) -> None:
    import matplotlib.figure

    bars = {
        "zarr-python": "#c9ced6",
        "tensorstore": "#a3abb8",
        "blosc2": "#737d8c",
        "RAM": "#e3a23b",
        "PatchLoader": "#1f6fde",
    }
    names = {"RAM": "NumPy in RAM", "PatchLoader": "chunkify"}
    figure = matplotlib.figure.Figure((10, 2.4), layout="constrained")
    for axes, (job, own) in zip(
        figure.subplots(1, len(results), sharey=True), results.items(), strict=True
    ):
        rates = [own["rates"][name] for name in bars]
        drawn = axes.barh(
            [names.get(name, name) for name in bars], rates, color=list(bars.values())
        )
        axes.bar_label(drawn, list(map(_number, rates)), padding=3, fontsize=9)
        axes.set(title=job, xticks=[], xlim=(0, max(rates) * 1.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    figure.supxlabel(
        "Normalised samples per second on two cores; each peer in a plain DataLoader", fontsize=10
    )
    figure.savefig(DOCS / "speed.png", dpi=130)


def write(section: str, results: dict) -> None:
    writers = {
        "warm": _warm,
        "cold": _cold,
        "conversion": _conversion,
        "sweep": _sweep,
        "training": _training,
    }
    text, page = writers.get(section, _large)(results), DOCS / "performance.md"
    print(text, flush=True)
    marked = re.compile(f"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        marked.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text("utf-8")), "utf-8"
    )
    if section == "warm":
        _chart(results)
