"""Read augmented windows into arrays."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from chunkify.augment.kernel.batch import augment, request_for
from chunkify.augment.kernel.finish import finish
from chunkify.augment.kernel.locate import PLACES
from chunkify.augment.kernel.tables import INTO_BOX, Scratch
from chunkify.augment.program import Augmentation
from chunkify.augment.scales import at_smaller_scales
from chunkify.files.jpeg import Part
from chunkify.native.processor import aligned_bytes
from chunkify.store.kernel.reshape import reshape
from chunkify.store.read.jpegs import Group
from chunkify.store.read.reader import STREAM_BYTES, Reader


class AugmentingReader(Reader):
    """Reads and augments samples. The portable path gets its boxes by the inherited `read`.

    The warps and the intensity steps call no library, so both paths share them.
    """

    def __init__(self, augmentation: Augmentation) -> None:
        index = augmentation.index
        super().__init__(index, augmentation.into_box, hold_files=True)
        self._augmentation = augmentation
        self._scratches = augmentation.scratches
        self._program = augmentation.program(self.native)
        self._shrinks_jpegs = bool(self._steps.table["is_picture"].all())  # All share one box.

    def read_samples(
        self,
        samples: np.ndarray,
        dates: np.ndarray | None,
        arrays: Sequence[np.ndarray],
        reshapes: np.ndarray,
    ) -> None:
        """Fill one contiguous array for each output, with a row a `SAMPLE`, and run `reshapes`."""
        program = self._program
        row_bytes = program.fields["channels"] * program.fields["output_itemsize"]
        sizes = (len(samples) * int(program.size.prod()) * row_bytes).tolist()
        if [array.nbytes if array.flags.carray else -1 for array in arrays] != sizes:
            raise ValueError("an array does not fit its output")
        outputs = np.array([array.ctypes.data for array in arrays])
        dates = self._checked_dates(samples["case"], dates)
        parts = None
        if self._pictures:
            shrinks = np.ones(len(samples), int)
            if self._shrinks_jpegs:
                samples, shrinks = at_smaller_scales(samples, self.index, program.size)
            bottoms = np.maximum(samples["low"][:, 1] + samples["size"][:, 1], 0)
            parts = list(map(Part, shrinks.tolist(), bottoms.tolist()))
        if not self.native:
            self._read_portably(samples.copy(), dates, outputs, parts)
            reshape(reshapes, 0, len(samples))
            return
        with self._scratch(samples) as scratch:
            for group in self._pictures.groups(samples["case"], parts):
                is_large = max(sizes) >= STREAM_BYTES
                self._augment(samples, dates, group, outputs, scratch, is_large, reshapes)

    def _augment(
        self,
        samples: np.ndarray,
        dates: np.ndarray,
        group: Group,
        outputs: np.ndarray,
        scratch: Scratch,
        is_large: bool,
        reshapes: np.ndarray,
    ) -> None:
        program = self._program
        first = group.rows.start
        stop = group.rows.stop
        samples = samples[:stop]
        self.supply(
            lambda access, progress: augment(
                access,
                program,
                samples,
                dates,
                first,
                outputs,
                scratch,
                is_large,
                reshapes,
                progress,
            ),
            lambda: [request_for(program, samples, dates, row) for row in range(first, stop)],
            group,
        )

    def _read_portably(
        self, samples: np.ndarray, dates: np.ndarray, outputs: np.ndarray, parts: list[Part] | None
    ) -> None:
        samples["way"] = INTO_BOX
        axes = slice(3 - self.index.ndim, None)
        with self._scratch(samples) as scratch:
            for row, sample in enumerate(samples):
                channel, *spatial = sample["strides"].tolist()
                boxes, at = [], 0
                for output in self.outputs:
                    shape = 1, *output.lead_shape, *sample["size"][axes].tolist()
                    lead = (channel * output.dates, channel) if output.dates else (channel,)
                    strides = np.multiply((0, *lead, *(*spatial, 1)[axes]), output.dtype.itemsize)
                    boxes.append(np.ndarray(shape, output.dtype, scratch.boxes, at, tuple(strides)))
                    at += output.layers * channel * output.dtype.itemsize
                this_row = slice(row, row + 1)
                corners = samples["low"][this_row, axes]
                self.read(
                    samples["case"][this_row],
                    corners,
                    boxes,
                    dates[this_row],
                    parts and parts[this_row],
                )
                finish(self._program, samples, outputs, row, scratch)

    @contextlib.contextmanager
    def _scratch(self, samples: np.ndarray) -> Iterator[Scratch]:
        """Lend scratch memory. It is reused, since fresh pages cost as much as filling them."""
        try:
            parts = list(self._scratches.pop())
        except IndexError:
            parts = [*[aligned_bytes(0)] * 3, aligned_bytes(PLACES.itemsize).view(PLACES)]
        for number, size in enumerate(self._augmentation.scratch_bytes(samples)):
            if len(parts[number]) < size:
                parts[number] = aligned_bytes(size + size // 4)
        scratch = Scratch(*parts)
        yield scratch
        self._scratches.append(scratch)
