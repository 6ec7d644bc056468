"""The forms in which the models of `transformers` take sound."""

import functools
from collections.abc import Callable, Iterator

import torch

from fxhlo_tools.sources.examples import Keywords, Maker, Sizes

Form = Callable[[Sizes], Keywords]

_MASKS = ("input_features_mask", "feature_attention_mask", "audio_mel_mask", "padding_mask", "input_values_mask")
_BINS = "num_mel_bins n_mel_bins feature_projection_input_dim input_feat_per_channel input_feat_size input_dim".split()
_USUAL_BINS = (128, 80)
# About a second of sound. The second length is a multiple of most codecs' frames.
_SAMPLES, _FRAMES = (16_000, 15_360), 128


class Sound:
    """`length` names the axis of time, and its default goes with each form."""

    def __init__(self, maker: Maker, key: str, length: str) -> None:
        self._maker, self._key, self._length = maker, key, length
        self._bins = maker.setting(*_BINS)

    def forms(self) -> Iterator[tuple[Form, Sizes]]:
        maker = self._maker
        frames = maker.setting("max_length", within=maker.configs[:1]) if self._bins else None
        frames = frames or 2 * maker.setting("n_window", default=_FRAMES // 2)  # some encoders cut them into chunks
        stacked = maker.setting("num_stacked_frames", default=1)
        spectra: list[tuple[Form, Sizes]] = [
            (functools.partial(form, bins), {self._length: frames})
            for bins in dict.fromkeys([self._bins and self._bins * stacked, None, *_USUAL_BINS])
            for form in (self._frames_first, self._bins_first)
        ]
        if self._bins and (positions := maker.setting("max_source_positions")):  # Whisper's kind takes one fixed window
            spectra.insert(0, (functools.partial(self._bins_first, self._bins, frames=2 * positions), {}))
        if size := maker.setting("spec_size"):
            spectra.insert(0, (self._picture, {self._length: size}))
        order = (self._wave, self._wave_in_channels)[:: -1 if maker.setting("audio_channels") else 1]
        waves = [(form, {self._length: samples}) for samples in _SAMPLES for form in order]
        is_spectrum = "values" not in self._key or (self._bins and not maker.setting("conv_stride"))
        yield from spectra + waves if is_spectrum else waves + spectra

    def _with_masks(self, sound: torch.Tensor, length: int) -> Keywords:
        batch, mask = len(sound), torch.ones(len(sound), length, dtype=torch.int64)
        inputs = {self._key: sound} | {name: mask.bool() if "mel" in name else mask.clone() for name in _MASKS}
        if "attention_mask" in self._maker.required:
            inputs["attention_mask"] = mask
        if self._key != "input_values" and "input_values" in self._maker.required:  # the wave beside its spectrum
            inputs["input_values"] = self._maker.normal(batch, 1, length * self._maker.setting("hop_length", default=1))
        inputs["input_values_cutoffs"] = torch.full((batch, 1), length)
        return inputs | {"is_longer": torch.zeros(batch, 1, dtype=torch.bool)}

    def _wave(self, sizes: Sizes) -> Keywords:
        return self._with_masks(self._maker.normal(sizes["batch"], sizes[self._length]), sizes[self._length])

    def _wave_in_channels(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], self._maker.setting("audio_channels", default=1), sizes[self._length])
        return self._with_masks(self._maker.normal(*shape), shape[2])

    def _frames_first(self, bins: int | None, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], sizes[self._length], bins or self._maker.width(self._key))
        return self._with_masks(self._maker.normal(*shape), shape[1])

    def _bins_first(self, bins: int | None, sizes: Sizes, frames: int | None = None) -> Keywords:
        shape = (sizes["batch"], bins or self._maker.width(self._key), frames or sizes[self._length])
        return self._with_masks(self._maker.normal(*shape), shape[2])

    def _picture(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], 1, sizes[self._length], self._bins)
        return self._with_masks(self._maker.normal(*shape), shape[2])
