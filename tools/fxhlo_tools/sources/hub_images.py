"""The forms in which the models of `transformers` take images and video."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxhlo_tools.sources.examples import Keywords, Maker, Sizes, pair

Form = Callable[[Sizes], Keywords]


class Images:
    """Each form gives the pixels, and whatever may describe them, under every name that such an input has."""

    def __init__(self, maker: Maker, key: str, is_video: bool, processor: Callable[[], Any]) -> None:
        self._maker, self._key, self._is_video, self._processor = maker, key, is_video, processor
        # The vision tower's settings come first.
        towers = [each for each in maker.configs if re.search("vision|visual|vit|clip", each.model_type, re.I)]
        self._configs = [*[each for each in towers if each is not maker.configs[0]], *maker.configs]
        self._channels = self._setting("num_channels", "in_channels", "in_chans", default=3)
        self._patch = pair(self._setting("patch_size", "spatial_patch_size", default=16))[0]
        merges = ("spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size", "downsample_factor")
        self._merge = int(pair(self._setting(*merges, default=1))[0])
        self._depth = self._setting("temporal_patch_size", "patch_temporal", default=1)
        side = self._setting("image_size", "img_size", "max_img_size", "resolution")
        is_grid = any(re.search("grid|_position_ids|spatial_shapes", each) for each in maker.accepted)
        self._grid = 2 * self._merge if self._merge > 1 else 4
        height, width = pair(side or (self._grid * self._patch if is_grid else 224))
        if "image_token_pooling" in maker.accepted:  # it takes whole crops
            self._grid = height // self._patch
        if "prompt_pixel_values" in maker.accepted:  # the prompt is put above the image
            height //= 2
        self.sizes = {"height": height, "width": width}

    def forms(self) -> Iterator[Form]:
        stacks = [self._frames, self._channels_then_frames]
        patches = [self._rows_of_patches, self._patches, self._rows_of_squares, self._rows_of_merged_patches]
        patches += [self._patches_of_any_width, self._rows_of_tubes]
        whole = [self._plain, self._one_tile, self._tiles, self._tiles_of_one_image, self._one_camera]
        if self._setting("patch_embed_hidden_size"):
            yield from (functools.partial(self._numbered_patches, extra) for extra in (0, 2))
        elif any("grid" in name or name == "spatial_shapes" for name in self._maker.accepted):
            yield from patches + (stacks if self._is_video else whole)
        elif self._is_video or self._setting("num_frames", within=self._configs[:1]):
            yield from stacks + whole[:1] + patches
        else:
            yield from whole + patches + stacks

    def _setting(self, *names: str, default: Any = None, within: Any = ()) -> Any:
        return self._maker.setting(*names, default=default, within=within or self._configs)

    def _plain(self, sizes: Sizes) -> Keywords:
        maker, batch, side = self._maker, sizes["batch"], (sizes["height"], sizes["width"])
        pixels = maker.normal(batch, self._channels, *side)
        mask = torch.ones(batch, *side, dtype=torch.int64)
        mask[-1:, :, max(side[1] * 3 // 4, 1) :] = 0
        inputs = {self._key: pixels, "pixel_mask": mask, "image_sizes": _each_row(batch, *side)}
        inputs["dataset_index"] = torch.zeros(batch, dtype=torch.int64)
        for name in self._maker.accepted:
            if name in ("prompt_pixel_values", "prompt_masks"):
                inputs[name] = maker.normal(*pixels.shape)
            elif name == "prompt_depth":
                inputs[name] = maker.uniform(batch, 1, *side)
            elif name == "input_points":
                inputs[name] = maker.uniform(batch, 1, 2, 2) * min(side)
            elif name.endswith("_pixel_values") and name != self._key:  # a second tower's, such as high_res_
                tower = getattr(maker.configs[0], name.replace("pixel_values", "vision_config"), None)
                inputs[name] = maker.normal(batch, self._channels, *pair(getattr(tower, "image_size", side)))
        return inputs

    def _stacked(self, sizes: Sizes, *counts: int) -> Keywords:
        batch, side = sizes["batch"], (sizes["height"], sizes["width"])
        return {
            self._key: self._maker.normal(batch, *counts, self._channels, *side),
            "image_sizes_videos" if self._is_video else "image_sizes": _each_row(batch, *side),
        }

    def _one_tile(self, sizes: Sizes) -> Keywords:
        inputs = self._stacked(sizes, 1)
        return inputs | {
            "pixel_attention_mask": torch.ones_like(inputs[self._key][:, :, 0], dtype=torch.bool),
            "image_attention_mask": torch.ones(sizes["batch"], sizes["length"], 1, dtype=torch.int64),
        }

    def _one_camera(self, sizes: Sizes) -> Keywords:
        return self._stacked(sizes, 1) | {"pixel_attention_mask": torch.ones(sizes["batch"], 1, dtype=torch.bool)}

    def _tiles(self, sizes: Sizes) -> Keywords:
        """The whole image, and its tiles at the first resolution that the model lists."""
        height, width = self._setting("image_grid_pinpoints", default=[[sizes["height"], sizes["width"]]])[0]
        tiles = -(-height // sizes["height"]) * -(-width // sizes["width"])
        grid = (sizes["batch"], 1 + tiles, sizes["height"] // self._patch, sizes["width"] // self._patch)
        described = {"image_sizes": _each_row(grid[0], height, width), "image_attention_mask": torch.ones(grid)}
        return self._stacked(sizes, 1 + tiles) | described

    def _tiles_of_one_image(self, sizes: Sizes) -> Keywords:
        batch, tiles = sizes["batch"], self._setting("max_num_tiles", default=1)
        mask = torch.ones(batch, 1, tiles, dtype=torch.int64)
        described = {"aspect_ratio_ids": _each_row(batch, 1), "aspect_ratio_mask": mask}
        described["cross_attention_mask"] = mask[:, None].repeat(1, sizes["length"], 1, 1)
        return self._stacked(sizes, 1, tiles) | described

    def _frames(self, sizes: Sizes) -> Keywords:
        frames = self._setting("num_frames", "frames_per_clip", default=2)
        return self._stacked(sizes, frames) | {"padding_mask_videos": torch.ones(sizes["batch"], frames).long()}

    def _channels_then_frames(self, sizes: Sizes) -> Keywords:
        return {self._key: self._frames(sizes)[self._key].transpose(1, 2).contiguous()}

    def _on_grid(self, sizes: Sizes, pixels: torch.Tensor) -> Keywords:
        batch, grid, medium = sizes["batch"], self._grid, "video" if self._is_video else "image"
        places = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).flip(1).repeat(batch, 1, 1)
        inputs = {
            self._key: pixels,
            f"{medium}_grid_thw": _each_row(batch, 1, grid, grid),
            f"{medium}_merge_sizes": torch.full((batch,), self._merge),
            f"{medium}_position_ids": places,
        }
        if self._is_video:
            return inputs | {"num_frames_per_video": torch.ones(batch, dtype=torch.int64)}
        return inputs | {
            "image_token_pooling": torch.arange(grid * grid // 4 * 4).view(-1, 4).repeat(batch, 1),
            "image_grids": _each_row(batch, 1, grid * grid // 4, 0, 0),
            "image_num_crops": torch.ones(batch, dtype=torch.int64),
            **{name: _each_row(batch, grid, grid) for name in ("spatial_shapes", "image_grid_hw", "target_sizes")},
            **{name: inputs[f"image_{name}"] for name in ("grid_thw", "merge_sizes")},
            "pixel_position_ids": places,
            "pixel_attention_mask": torch.ones(batch, grid * grid, dtype=torch.int64),
        }

    def _patch_size(self) -> int:
        return self._channels * self._depth * self._patch**2

    def _rows_of_patches(self, sizes: Sizes) -> Keywords:
        return self._on_grid(sizes, self._maker.normal(sizes["batch"] * self._grid**2, self._patch_size()))

    def _rows_of_merged_patches(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"] * self._grid**2, *pair(self._patch * self._merge), self._channels)
        return self._on_grid(sizes, self._maker.normal(*shape))

    def _rows_of_squares(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"] * self._grid**2, self._channels, self._patch, self._patch)
        return self._on_grid(sizes, self._maker.normal(*shape))

    def _rows_of_tubes(self, sizes: Sizes) -> Keywords:
        shape = (sizes["batch"] * self._grid**2, self._depth, self._patch, self._patch, self._channels)
        return self._on_grid(sizes, self._maker.normal(*shape))

    def _patches(self, sizes: Sizes, width: int | None = None) -> Keywords:
        return self._on_grid(sizes, self._maker.uniform(sizes["batch"], self._grid**2, width or self._patch_size()))

    def _patches_of_any_width(self, sizes: Sizes) -> Keywords:
        return self._patches(sizes, self._maker.width(self._key))

    def _numbered_patches(self, extra: int, sizes: Sizes) -> Keywords:
        """Each starts with its row and its column, counted from 1."""
        inputs = self._patches(sizes, self._setting("patch_embed_hidden_size") + extra)
        inputs[self._key][..., :2] = inputs["pixel_position_ids"] + 1
        return inputs

    def processed(self, sizes: Sizes) -> Keywords:
        """What the model's image processor makes of random pictures."""
        pictures = [self._maker.integers(0, 256, *self.sizes.values(), 3).byte().numpy() for _ in range(sizes["batch"])]
        inputs = dict(self._processor()(pictures, return_tensors="pt"))
        for name, value in inputs.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                inputs[name] = value.to(self._maker.dtype)
        inputs = {self._key: inputs.get("pixel_values"), "grid_thw": inputs.get("image_grid_thw")} | inputs
        return {name: value for name, value in inputs.items() if name in self._maker.accepted and value is not None}


def _each_row(batch: int, *values: int) -> torch.Tensor:
    return torch.tensor([values] * batch).view(batch, len(values))
