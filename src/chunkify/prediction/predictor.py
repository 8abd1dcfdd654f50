"""A model, a store and the options, checked against one another and ready to run."""

import numpy as np

from chunkify.errors import UsageError
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.samples import SampleOptions
from chunkify.numeric.digests import digest
from chunkify.prediction.answers import answer_of
from chunkify.prediction.coverage import Coverage
from chunkify.prediction.device import Array
from chunkify.prediction.heads import Head, class_head, score_head
from chunkify.prediction.identity import Identity, described, summary
from chunkify.prediction.inference import Inference, mirrored_axes
from chunkify.prediction.models import Ensemble
from chunkify.prediction.options import Options
from chunkify.sampling.lattice import GridWindows
from chunkify.sampling.windows import window_size
from chunkify.store.format.history import Trial
from chunkify.store.store import Store
from chunkify.store.view import View


class Predictor:
    """The inference, the head and the coverage of one prediction.

    Make it from `Options.completed`, inside `ensemble.evaluating()`, since it runs the model.
    """

    def __init__(self, ensemble: Ensemble, view: View, options: Options, as_learnt: bool) -> None:
        self._ensemble, self._view, self._options = ensemble, view, options
        self.inputs = list(options.fields or ())
        self.times = options.fixed_times(keeps_lead=as_learnt)
        ensemble.takes_dates = self.times is not None
        samples = SampleOptions(
            normalize=options.normalize,
            fields=self.inputs,
            image_fill=options.image_fill or 0,
            as_2d=bool(options.as_2d),
            times=self.times,
            takes_latest=True,
        )
        windows = GridWindows(options.overlap, window_size(view, options.size))
        whole_cases = Store(View(view.index, view.cases))
        self._pipeline = SamplePipeline(whole_cases, windows, samples, options.transform)
        self.inference = Inference(ensemble, self._pipeline, options)
        width = self.inference.footprint.channels
        # Made-up scores of one voxel, which show what the activation does.
        self._ramp = np.linspace(-1, 2, width, dtype=np.float32).reshape(-1, *[1] * view.index.ndim)
        self._activated_ramp = self._activated(self._ramp)
        self.answer = answer_of(view.index, options, len(self._activated_ramp))
        if options.mirror is not False:
            self._choose_mirrors()
        self.head = self._head(as_learnt)
        self.coverage = Coverage(
            view.with_times(self.times), self.inputs, self.inference.footprint.window
        )

    def identity(self, version: str | None, on_source: bool) -> Identity | None:
        """Return what tells this run from others. A plain function needs a `version` for that."""
        weights = self._ensemble.weights_digest()
        if not (weights or version):
            return None
        view, options, inference = self._view, self._options, self.inference
        fitted = self._pipeline.spec.normalize
        settings = digest(
            (weights, version),
            (view.index.revision, view.names, repr(view.blocks), self.inputs, on_source),
            (fitted and fitted._to_json(), float(options.image_fill or 0)),
            (bool(options.as_2d), bool(options.channels_last)),
            (repr(inference.footprint), inference.batch_size, inference.axes),
            (repr(self.head.spec), options.threshold, repr(self.answer)),
            (described(options.activation), described(options.transform), repr(self.times)),
        )
        trial = self._summarised([inference.trial, *inference.probes])
        return Identity(settings, trial, lambda: self._summarised(inference.try_out()))

    def _choose_mirrors(self) -> None:
        inference, ndim = self.inference, self._view.index.ndim
        axes = mirrored_axes(self._options.mirror, inference.footprint, inference.trial.ndim - 2)
        swapped = self.answer.mirrored_channels(inference.footprint.channels) if axes else None
        setup = self._options.setup
        learnt = setup._samples.flipped_axes if setup else []
        if swapped is not None and not learnt:  # Only this mirror exchanges left and right.
            grid = self._view.index.grid(self._view.cases[0])
            learnt = [int(np.abs(grid.directions).argmin()) if grid.orientation else ndim - 1]
        if learnt and self._options.mirror is True:
            axes = [axis for axis in axes if axis + ndim in learnt]
        inference.mirror(axes, swapped)

    def _summarised(self, arrays: list[Array]) -> Trial:
        return list(map(summary, [*map(self._ensemble.device.fetch, arrays), self._activated_ramp]))

    def _activate(self, scores: Array) -> Array:
        device, given = self._ensemble.device, self._options.activation
        if given is None:
            return scores
        function = getattr(device, given) if isinstance(given, str) else given
        return device.as_float(function(scores[None])[0])

    def _activated(self, scores: np.ndarray) -> np.ndarray:
        device = self._ensemble.device
        return device.fetch(self._activate(device.send(scores.copy())))

    def _head(self, as_learnt: bool) -> Head:
        options = self._options
        scores = score_head(self._activate, len(self._activated_ramp), self.answer)
        if not options.classes and options.threshold is None:
            if options.label_map and not as_learnt:
                raise UsageError("label_map applies to classes. Add classes=True.")
            return scores
        threshold = options.threshold
        if not self.answer.regions and scores.width > 1:
            self._check_likeliest(scores.width)
        elif threshold is None:
            threshold = self._activated_threshold() if options.activation else self._raw_threshold()
        return class_head(self._ensemble.device, scores, threshold, self.answer, as_learnt)

    def _check_likeliest(self, width: int) -> None:
        """Refuse to take the likeliest channel where that is not what is meant."""
        if self._options.threshold is not None:
            raise UsageError(
                f"threshold= is for one channel or for regions=, and the model gives {width}. Use "
                "classes=True."
            )
        activated = self._activated_ramp
        sigmoid = 1 / (1 + np.exp(-self._ramp))
        is_sigmoid = activated.shape == sigmoid.shape and np.allclose(activated, sigmoid, 0, 1e-3)
        if is_sigmoid if self._options.activation else self._ensemble.ends_in_sigmoid:
            raise UsageError(
                f"After a sigmoid, all {width} channels may be unlikely, so the likeliest is no "
                "class. Say what each stands for with regions=. If channel 0 is the background, "
                "give activation='softmax'."
            )

    def _activated_threshold(self) -> float:
        low, high = (self._activated(np.full_like(self._ramp, end)) for end in (-30, 30))
        is_probability = 0 <= low.min() <= low.max() <= 0.5 and high.max() <= 1
        if not is_probability or self._ensemble.ends_in_sigmoid:
            raise UsageError(
                "This activation does not turn the model's logits into probabilities, so 0.5 is no "
                "threshold for it. Give threshold=, or leave the activation out."
            )
        return 0.5

    def _raw_threshold(self) -> float:
        """The threshold for outputs without an activation: 0 for logits, 0.5 for probabilities."""
        if not self.answer.regions:
            raise UsageError(
                "One channel needs a threshold= to become classes: 0 for logits, or "
                "activation='sigmoid'."
            )
        if self._ensemble.ends_in_sigmoid:
            return 0.5
        probe = self.inference.probes[0]
        if probe.min() < 0 or probe.max() > 1:
            return 0.0
        raise UsageError(
            "The model's first outputs lie between 0 and 1, so they may be probabilities or "
            "logits. Give threshold=0.5 for probabilities, or threshold=0 for logits."
        )
