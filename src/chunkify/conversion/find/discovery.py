"""Find the files of each case, in whichever way the request names them."""

from collections.abc import Mapping

from chunkify.conversion.find.datasets import DataSet, from_dataset
from chunkify.conversion.find.findings import Findings, Search
from chunkify.conversion.find.manifests import from_manifest
from chunkify.conversion.find.pairing import from_patterns, pair_keypoints
from chunkify.conversion.find.patterns import Pattern
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError, advice_for
from chunkify.spec.rules import StoreSpec


def find(
    request: Request, spec: StoreSpec, dataset: DataSet | None, stored: Mapping[str, str]
) -> Findings:
    """Find the files of each case, from a data set, a manifest, or patterns and loose sources.

    `stored` has the name of a stored case for each file that the store was made from.
    """
    search = Search(stored_cases=stored)
    try:
        if dataset:
            from_dataset(search, dataset)
            if request.keypoints:
                points = Pattern.parse(request.keypoints)
                pair_keypoints(search, points, dict(points.matches()))
        elif request.manifest:
            from_manifest(search, request, spec, request.manifest)
        else:
            from_patterns(search, request, spec)
    except OSError as error:
        raise SourceError(
            f"Cannot list {error.filename}: {error.strerror}. "
            + advice_for(error, "Check its permissions.")
        ) from error
    return search.findings(list(spec.fields))
