"""The work of `chunkify predict`: convert, predict and export, by way of a hidden folder."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock

import chunkify
from chunkify.conversion.options.parsers import parse_part
from chunkify.conversion.resolve.like import has_spec
from chunkify.errors import ChunkifyError, UsageError, shown
from chunkify.export.planning import planned_files, writer_for
from chunkify.files.outputs import output_path
from chunkify.numeric.digests import digest
from chunkify.store.store import Store, as_view
from chunkify.torch import predict
from chunkify.torch.model_files import load_model
from chunkify.torch.tensors import best_device

_MODEL_SUFFIXES = (".pt2", ".pt", ".pth", ".ts", ".torchscript", ".ckpt", ".pkl")
_CONVERT_OPTIONS = ("image", "mask", "manifest", "case_column", "accept")
_ARGUMENT = re.compile(
    r"\b(classes|threshold|activation|mirror|covers|size)=(?:True|'(\w+)'|(\d+\.?\d*))?"
)


def predict_files(
    paths: Sequence[str],
    output: str,
    device: str | None,
    part: str | None,
    overwrite: bool,
    **options: Any,
) -> list[str]:
    """Convert, predict and export. Return the paths written, which are none after a part."""
    files = [path for path in paths if path.lower().endswith(_MODEL_SUFFIXES)]
    if not files:
        raise UsageError(
            f"{paths[0]} is no model of torch.export (.pt2) or TorchScript (.pt or .ts). Run any "
            "other in Python, with chunkify.predict."
        )
    is_store = output.rstrip("/").lower().endswith(".zarr")
    if not is_store:
        writer_for(output_path(output))  # Refuse a wrong output before any file is converted.
    options["setup"] = chunkify.Setup.load(options["setup"])
    share = _share(part) if part else None
    options |= {"device": best_device(device), "part": share}
    models = [load_model(path, options["device"]) for path in files]
    options["resume"] = digest(list(map(_file_digest, files)))
    convert_options = {key: options.pop(key) or None for key in _CONVERT_OPTIONS}
    work = _work_folder(output)
    sources = [path for path in paths if path not in files]
    store = _converted(sources, convert_options, options["setup"], work, options["quiet"])
    if is_store:
        found = _predicted(models, store, output, overwrite, options)
        written = [output] if found else []
    else:
        export_marker = work / f"exporting-{options['resume']}"
        planned_files(as_view(store), output, overwrite or export_marker.exists())
        found = _predicted(models, store, work / "found.zarr", True, options)
        if found:
            export_marker.touch()  # A rerun may then overwrite the files that this one began.
        written = list(map(str, chunkify.export(found, output, overwrite=True) if found else ()))
    if found:
        shutil.rmtree(work, ignore_errors=True)
    return written


def _share(part: str) -> tuple[int, int]:
    try:
        return parse_part(part)
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"--part cannot be {shown(part)}. Give I/N, auto or auto/N.") from None


def _file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _work_folder(output: str) -> Path:
    """Return a folder beside the results, which all the parts of a job find."""
    if "://" in output and output.rstrip("/").endswith(".zarr"):
        return Path(f".chunkify-{digest(output)[:12]}").absolute()
    pattern = Path(output_path(output)).absolute()
    parent = next(folder for folder in pattern.parents if "{case}" not in str(folder))
    return parent / f".chunkify-{digest(str(pattern.relative_to(parent)))[:12]}"


def _converted(
    sources: list[str],
    convert_options: dict[str, Any],
    setup: chunkify.Setup,
    work: Path,
    quiet: bool,
) -> Store:
    if len(sources) == 1 and not any(convert_options.values()) and _is_store(sources[0]):
        return chunkify.open(sources[0])
    work.mkdir(parents=True, exist_ok=True)
    path = work / f"{digest(setup._to_json(), sources, convert_options)[:12]}.zarr"
    try:
        with filelock.FileLock(work / "lock"):  # One part converts, and the others wait for it.
            options = {"like": setup, "prune": True, "quiet": quiet, **convert_options}
            store = chunkify.convert(sources or None, path, **options)
    except ChunkifyError as error:
        text = str(error).replace(f"setup://{setup._preparation.model_digest}", "The setup")
        is_of_several = convert_options["mask"] or re.search(r"--mask|channels", text)
        if sources and is_of_several:
            text += "\nIf a case has several files, give a pattern with {case} as --image."
        if re.search(r"--(?!accept)", text):
            text += "\nFor an option that predict lacks, run `chunkify convert --like SETUP` first."
        raise type(error)(text) from error
    assert store is not None
    return store


def _is_store(path: str) -> bool:
    return has_spec(path) and ("://" not in path or path.rstrip("/").endswith(".zarr"))


def _predicted(
    models: list[Any], store: Store, output: str | os.PathLike[str], overwrite: bool, options: Any
) -> Any:
    """Predict, and reword any error for the command line."""
    try:
        return predict(models, store, output, overwrite=overwrite, **options)
    except UsageError as error:
        flags = _ARGUMENT.sub(lambda m: f"--{m[1]} {m[2] or m[3] or ''}".strip(), str(error))
        raise UsageError(flags.replace("overwrite=True", "--overwrite")) from error
    except (RuntimeError, AssertionError) as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise UsageError(
            f"The model failed: {lines[-1]}\nCheck that the setup is "
            "this model's. If memory ran out, give a smaller --batch-size."
        ) from error
