"""Preprocessing: from an image to the pixels that attacks perturb, and from those to the backbone's input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms
from transformers import BaseImageProcessor

from hf_roli.data import processors
from hf_roli.data.decoding import ImageSource, convert_to_rgb, get_image_size, is_float_tensor
from hf_roli.data.processors import Geometry, ResizeMode
from hf_roli.data.resampling import FILTERS, resize_pixels
from hf_roli.utils.errors import RoliError

Size = tuple[int, int]

_PHOTO_CROP_FRACTION = 224 / 256
_MAX_ASPECT_RATIO = 16
_TORCHVISION_FILTERS: Mapping[int, InterpolationMode] = {
    Image.Resampling.NEAREST: InterpolationMode.NEAREST_EXACT,
    Image.Resampling.BILINEAR: InterpolationMode.BILINEAR,
    Image.Resampling.BICUBIC: InterpolationMode.BICUBIC,
}


@dataclass(frozen=True)
class PixelSpec:
    """A model's preprocessing. Sizes are (height, width).

    Resizing to `input_size` and normalization are applied after the attack, so `eps` is always in pixel units.

    Attributes:
        attack_size: The size of the `[0, 1]` pixels that attacks perturb.
        input_size: The size of the backbone's input.
        mean: The normalization mean of each channel.
        std: The normalization standard deviation of each channel.
        shortest_edge: The shorter side before the center crop. `None` resizes to `resize_size`.
        resample: The value of a Pillow resampling filter.
        block_count: Downsampling to `input_size` treats this many blocks per side separately. With one block per
            patch, an export can fold it into the patch embedding.
        resize_size: The size before the center crop. `None` resizes directly to `attack_size`.
        resize_mode: How an image is fitted to `resize_size`. `squash` changes its aspect ratio, `cover` overflows one
            side, `contain` pads one side with the mean, and `crop_first` takes the crop from the central square.
        rounds_crop_to_even: Whether the crop's offset is rounded as in timm, or else down, as in transformers.
        is_bgr: Whether the backbone takes its channels in reverse order. Pixels, `mean` and `std` are always RGB.
        upsamples_like_processor: Whether pixels smaller than `input_size` get the resizing and the crop above after
            the attack, or else bilinear upsampling.
        resizes_with_torchvision: Whether torchvision resizes images, or else Pillow. They differ by a few levels.
        reduces_jpeg_scale: Whether a much larger JPEG file is decoded at a reduced scale, which is faster.
    """

    attack_size: Size
    input_size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    shortest_edge: int | None = None
    resample: int = Image.Resampling.BILINEAR.value
    block_count: int = 1
    resize_size: Size | None = None
    resize_mode: ResizeMode = "squash"
    rounds_crop_to_even: bool = False
    is_bgr: bool = False
    upsamples_like_processor: bool = False
    resizes_with_torchvision: bool = False
    reduces_jpeg_scale: bool = False

    @property
    def attack_shape(self) -> tuple[int, int, int]:
        """The (channels, height, width) of the pixels that attacks perturb."""
        return len(self.mean), *self.attack_size

    @classmethod
    def from_dict(cls, stored: Mapping[str, object]) -> Self:
        """Deserialize a spec.

        Args:
            stored: The fields by name, as parsed from JSON.

        Returns:
            The spec.
        """
        values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return cls(**values)

    @classmethod
    def from_processor(cls, processor: BaseImageProcessor, channel_count: int = 3, *, compare: bool = True) -> Self:
        """Reproduce an image processor, or raise a `RoliError`.

        Args:
            processor: A transformers or timm image processor, or a multimodal processor that contains one.
            channel_count: The model's number of input channels, 1 or 3.
            compare: Whether to verify the resizing and the crop, which a caller that replaces both can skip.

        Returns:
            A spec whose `attack_size` equals its `input_size`.
        """
        processor = getattr(processor, "image_processor", processor)
        geometry = processors.read_geometry(processor)
        mean, std, is_bgr = processors.measure_normalization(processor, geometry.input_size, channel_count)
        spec = cls(geometry.input_size, mean=mean, std=std, is_bgr=is_bgr, **geometry._asdict())
        is_tensor_backend = getattr(processor, "backend", None) == "torchvision"
        spec = replace(spec, resizes_with_torchvision=is_tensor_backend and spec.resample in _TORCHVISION_FILTERS)
        if compare:
            processors.compare_with_processor(spec, processor)
        is_bilinear = geometry == Geometry(spec.input_size, Image.Resampling.BILINEAR)
        is_differentiable = spec.resample in (*FILTERS, Image.Resampling.NEAREST)
        return replace(spec, upsamples_like_processor=is_differentiable and not is_bilinear)

    def for_photos(self, input_size: Size) -> Self:
        """Use ImageNet's resize-and-crop ratio, 256 to 224.

        Args:
            input_size: The backbone's input size.

        Returns:
            A copy that is attacked at `input_size`.
        """
        edge = round(max(input_size) / _PHOTO_CROP_FRACTION)
        spec = type(self)(input_size, input_size, self.mean, self.std, edge, self.resample)
        return replace(spec, is_bgr=self.is_bgr, reduces_jpeg_scale=True)

    def for_small_images(self, attack_size: Size) -> Self:
        """Attack images at their native size, and upsample them inside the model.

        Args:
            attack_size: The images' size. Images of `input_size` count as already cropped.

        Returns:
            A copy with that `attack_size`, and no crop before the attack.
        """
        if self._is_upsampled_like_processor(attack_size):
            return replace(self, attack_size=attack_size)
        return type(self)(attack_size, self.input_size, self.mean, self.std, is_bgr=self.is_bgr)

    def for_pixel_input(self) -> Self:
        """Remove the steps behind the attack, for a model that contains them.

        Returns:
            A copy with the same `pixels`, for which `to_model_input` is the identity.
        """
        identity = (0.0,) * len(self.mean), (1.0,) * len(self.std)
        if self._is_upsampled_like_processor(self.attack_size):
            return type(self)(self.attack_size, self.attack_size, *identity)
        return replace(
            self, input_size=self.attack_size, mean=identity[0], std=identity[1], is_bgr=False, block_count=1
        )

    def _is_upsampled_like_processor(self, size: Size) -> bool:
        is_smaller = size != self.input_size and size[0] <= self.input_size[0] and size[1] <= self.input_size[1]
        return self.upsamples_like_processor and is_smaller

    def to_processor(self) -> BaseImageProcessor:
        """Convert to a transformers image processor.

        Returns:
            A processor that produces the backbone's input with this spec's geometry and statistics. It resizes once,
            so it only approximates a spec that resizes both before and after the attack.
        """
        scale = 1 if self._is_upsampled_like_processor(self.attack_size) else self.input_size[0] / self.attack_size[0]
        edge = self.shortest_edge and round(self.shortest_edge * scale)
        size = self.resize_size and (round(self.resize_size[0] * scale), round(self.resize_size[1] * scale))
        geometry = Geometry(self.input_size, self.resample, edge, size, self.resize_mode, self.rounds_crop_to_even)
        return processors.build_processor(self, geometry)

    def pixels(self, source: ImageSource, *, uncropped: bool = False) -> Tensor:
        """Convert an image to the pixels that attacks perturb.

        Args:
            source: A path, a PIL image, an array or a tensor.
            uncropped: Whether to keep the margin for a random crop, which makes the result larger.

        Returns:
            `[0, 1]` pixels of shape `attack_shape`.
        """
        has_crop = (self.shortest_edge or self.resize_size) and not self._is_upsampled_like_processor(self.attack_size)
        shapes = self.attack_shape, (1, *self.attack_size), self.attack_size
        if is_float_tensor(source) and not has_crop and source.shape in shapes:
            return source.float().expand(len(self.mean), -1, -1)
        pixels: Tensor = transforms.pil_to_tensor(self.resize_and_crop(source, uncropped=uncropped))
        return pixels.contiguous() / 255

    def resize_and_crop(self, source: ImageSource, *, uncropped: bool = False) -> Image.Image:
        """Decode, resize and center-crop an image, which is the expensive part of `pixels`.

        Args:
            source: An image.
            uncropped: Whether to keep the margin for a random crop, which makes the result larger.

        Returns:
            An RGB image, or a grayscale one for a one-channel model, of `attack_size`.
        """
        crop, margin = self.attack_size, self.resize_size or (self.shortest_edge or 0,) * 2
        image: Image.Image = convert_to_rgb(source, target_side=max(margin) if self.reduces_jpeg_scale else None)
        image = image.convert("L") if len(self.mean) == 1 else image
        if self._is_upsampled_like_processor(crop):
            return image.resize(crop[::-1], resample=Image.Resampling.BILINEAR)
        crop = (max(crop[0], margin[0]), max(crop[1], margin[1])) if uncropped else crop
        size = get_image_size(source) if self.reduces_jpeg_scale else (image.height, image.width)
        kept_size, resized_size = self._plan_resizing(size, crop)
        if self.resize_mode == "crop_first":
            image = self._crop_image(image, kept_size)
        elif kept_size != size:
            image = transforms.center_crop(image, [side * min(image.size) // min(size) for side in kept_size])
        return self._crop_image(self._resize_image(image, resized_size), crop)

    def _resize_image(self, image: Image.Image, size: Size) -> Image.Image:
        if not self.resizes_with_torchvision:
            return image.resize(size[::-1], resample=self.resample)
        resized = transforms.resize(transforms.pil_to_tensor(image), list(size), _TORCHVISION_FILTERS[self.resample])
        result: Image.Image = transforms.to_pil_image(resized)
        return result

    def _plan_resizing(self, size: Size, crop: Size) -> tuple[Size, Size]:
        """Return the size of the central part of an image that is resized, and the size that it is resized to."""
        (height, width), short, target = size, min(size), self.resize_size or crop
        if self.resize_mode == "crop_first":
            return (max(int(crop[0] / target[0] * short), 1), max(int(crop[1] / target[1] * short), 1)), crop
        if self.shortest_edge or self.resize_mode == "cover":
            # Crop before resizing: upsampling all of an image that is 1 px wide would take gigabytes.
            height, width = (min(side, _MAX_ASPECT_RATIO * short) for side in size)
        if edge := self.shortest_edge:
            target = int(edge * height / short), int(edge * width / short)
        elif self.resize_mode != "squash":
            ratio = (min if self.resize_mode == "cover" else max)(height / target[0], width / target[1])
            target = max(round(height / ratio), 1), max(round(width / ratio), 1)
        return (height, width), target

    def get_crop_offset(self, size: Size, crop: Size) -> Size:
        """Locate a center crop.

        Args:
            size: The size of an image.
            crop: The size of the crop.

        Returns:
            Its top and left edges, which are negative where the image is padded.
        """
        halves = (size[0] - crop[0]) / 2, (size[1] - crop[1]) / 2
        top, left = (round(half) if self.rounds_crop_to_even and half > 0 else int(half) for half in halves)
        return top, left

    @property
    def _padding_color(self) -> tuple[int, ...]:
        return tuple(round(255 * value) * (self.resize_mode == "contain") for value in self.mean)

    def _crop_image(self, image: Image.Image, crop: Size) -> Image.Image:
        if crop == (image.height, image.width):
            return image
        top, left = self.get_crop_offset((image.height, image.width), crop)
        cropped = Image.new(image.mode, crop[::-1], self._padding_color)
        cropped.paste(image, (-left, -top))
        return cropped

    def _crop_pixels(self, pixels: Tensor, crop: Size) -> Tensor:
        height, width = pixels.shape[-2:]
        if crop == (height, width):
            return pixels
        top, left = self.get_crop_offset((height, width), crop)
        # A negative padding crops.
        padding = -left, left + crop[1] - width, -top, top + crop[0] - height
        if not any(self._padding_color):
            return F.pad(pixels, padding)
        color = _build_channel_values(self._padding_color, pixels) / 255
        return F.pad(pixels - color, padding) + color

    def to_model_input(self, pixels: Tensor) -> Tensor:
        """Resize to `input_size` and normalize, differentiably.

        Args:
            pixels: `[0, 1]` pixels of shape `(batch, channels, height, width)`.

        Returns:
            `pixel_values` of shape `(batch, channels, *input_size)`.
        """
        size = pixels.shape[-2], pixels.shape[-1]
        if self._is_upsampled_like_processor(size):
            kept_size, resized_size = self._plan_resizing(size, self.input_size)
            pixels = resize_pixels(self._crop_pixels(pixels, kept_size), resized_size, self.resample)
            pixels = self._crop_pixels(pixels, self.input_size)
        elif size[0] > self.input_size[0] or size[1] > self.input_size[1]:
            block_count = self.block_count if size == self.attack_size else 1
            pixels = resize_pixels(pixels, self.input_size, block_count=block_count)
        elif size != self.input_size:
            pixels = F.interpolate(pixels, self.input_size, mode="bilinear")
        mean, std = _build_channel_values((*self.mean, *self.std), pixels).chunk(2)
        pixel_values = (pixels - mean) / std
        return pixel_values.flip(-3) if self.is_bgr else pixel_values

    def from_model_input(self, pixel_values: Tensor) -> Tensor:
        """Invert the normalization, and raise a `RoliError` if the result is outside `[0, 1]`.

        Args:
            pixel_values: Normalized values of shape `(..., channels, height, width)`.

        Returns:
            `[0, 1]` pixels of the same shape.
        """
        mean, std = _build_channel_values((*self.mean, *self.std), pixel_values).chunk(2)
        pixels = (pixel_values.flip(-3) if self.is_bgr else pixel_values) * std + mean
        if pixels.min() < -0.01 or pixels.max() > 1.01:
            raise RoliError(
                f"The dataset's pixel_values were not normalized with this model's mean {self.mean} and std "
                f"{self.std}, so eps would not mean pixels. Use the model's processor, or pass raw images."
            )
        return pixels.clamp(0, 1)


def _build_channel_values(values: Sequence[float], reference: Tensor) -> Tensor:
    # Filled on the device: `torch.tensor` copies from the host, which stalls a GPU and fails in a CUDA graph.
    return torch.stack([reference.new_full((1, 1), value) for value in values])
