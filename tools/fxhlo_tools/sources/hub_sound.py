"""The forms in which the models of `transformers` take sound."""

import functools
from collections.abc import Callable, Iterator

import torch

from fxhlo_tools.sources.examples import Keywords, Maker, Sizes

Form = Callable[[Sizes], Keywords]

_MASKS = ("input_features_mask", "feature_attention_mask", "audio_mel_mask", "padding_mask", "input_values_mask")
_SAMPLES, _FRAMES = 16_000, 100  # one second of sound


class Sound:
    """`length` names the axis of time, and its default goes with each form."""

    def __init__(self, maker: Maker, key: str, length: str) -> None:
        self._maker, self._key, self._length = maker, key, length
        self._bins = maker.setting("num_mel_bins", "n_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")  # fmt: skip

    def forms(self) -> Iterator[tuple[Form, Sizes]]:
        maker = self._maker
        frames = maker.setting("max_length", within=maker.configs[:1]) if self._bins else None
        # Some encoders cut the frames into chunks.
        frames = frames or 2 * maker.setting("n_window", default=_FRAMES // 2)
        spectra = [(form, {self._length: frames}) for form in (self._frames_first, self._bins_first)]
        if self._bins and (positions := maker.setting("max_source_positions")):  # Whisper's kind takes one fixed window
            spectra.insert(0, (functools.partial(self._bins_first, frames=2 * positions), {}))
        if size := maker.setting("spec_size"):
            spectra.append((self._picture, {self._length: size}))
        waves = [(form, {self._length: _SAMPLES}) for form in (self._wave, self._wave_in_channels)]
        if maker.setting("audio_channels"):
            waves.reverse()
        yield from waves + spectra if "values" in self._key and not self._bins else spectra + waves

    def _with_masks(self, sound: torch.Tensor, length: int) -> Keywords:
        batch, mask = len(sound), torch.ones(len(sound), length, dtype=torch.int64)
        inputs = {self._key: sound} | {name: mask.bool() if "mel" in name else mask.clone() for name in _MASKS}
        if "attention_mask" in self._maker.required:
            inputs["attention_mask"] = mask
        return inputs | {"is_longer": torch.zeros(batch, 1, dtype=torch.bool)}

    def _width(self) -> int:
        return self._maker.width(self._key) if self._bins is None else self._bins

    def _wave(self, sizes: Sizes) -> Keywords:
        return self._with_masks(self._maker.normal(sizes["batch"], sizes[self._length]), sizes[self._length])

    def _wave_in_channels(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], self._maker.setting("audio_channels", default=1), sizes[self._length])
        return self._with_masks(self._maker.normal(*shape), shape[2])

    def _frames_first(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], sizes[self._length], self._width())
        return self._with_masks(self._maker.normal(*shape), shape[1])

    def _bins_first(self, sizes: Sizes, frames: int | None = None) -> Keywords:
        shape = (sizes["batch"], self._width(), frames or sizes[self._length])
        return self._with_masks(self._maker.normal(*shape), shape[2])

    def _picture(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"], 1, sizes[self._length], self._width())
        return self._with_masks(self._maker.normal(*shape), shape[2])
