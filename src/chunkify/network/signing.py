"""Signed URLs for an S3 bucket, so that the range client can read its ranges."""

from typing import Any


class Signer:
    """Signs URLs for the region that the bucket's answers name.

    botocore follows a bucket to its region, but signs URLs for the configured one. Use this on the
    event loop of `files`.
    """

    def __init__(self, files: Any) -> None:
        self._files = self._regional = files
        self._region: str | None = None
        self.has_answered = False
        """Whether the bucket has answered. Until then, its region is a guess."""

    async def listen(self) -> None:
        """Start to watch botocore's answers for the bucket's region. Later calls do nothing."""
        if self._region is None:
            client = await self._files.set_session()
            self._region = client.meta.region_name or ""
            client.meta.events.register("needs-retry.s3", self._note_region, unique_id="chunkify")

    async def url(self, path: str) -> str:
        return await self._regional._url(path)

    def _note_region(self, response: Any = None, **_: Any) -> None:
        if response is None:
            return
        answer, parsed = response
        region = answer.headers.get("x-amz-bucket-region") or parsed.get("Error", {}).get("Region")
        if region and region != self._region:
            options = dict(self._files.storage_options)
            options["client_kwargs"] = options.get("client_kwargs", {}) | {"region_name": region}
            self._regional = type(self._files)(skip_instance_cache=True, **options)
            self._region = region
        self.has_answered = True
