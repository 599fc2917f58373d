"""A loaded model, which generates images and token maps from prompts."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saco.core.batches import map_batches
from saco.core.errors import SacoError
from saco.core.images import Grid, RgbImage, from_pixels, to_pixels
from saco.engine.backbone import Backbone
from saco.engine.cost import estimate_bytes_per_image
from saco.engine.generation import Generation
from saco.engine.hooks import has_ungated_sensitive_entry
from saco.engine.loop import Drawing
from saco.engine.method import Method, run_method, validate_method
from saco.engine.request import GenerationRequest, build_requests
from saco.engine.sampler import Sampler
from saco.engine.specs import ModelSpec
from saco.infinity.schedules import list_aspect_ratio_schedules
from saco.infinity.vae import Vae

MAX_VAE_BATCH_PIXELS = 2**17
TokenMaps = Sequence[NDArray[np.bool_]]


def _to_list(values: Any, parameter_name: str) -> list[Any]:
    """Convert an ordered iterable. Iterating a table or dict would yield its keys, and a set has no order."""
    if getattr(values, "ndim", 1) > 1:
        raise SacoError(f"{parameter_name} must be a list, not a table. Pass one of its columns.")
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise SacoError(
            f"{parameter_name} must be a list, not {type(values).__name__}. Put a single value in brackets."
        )
    return list(values)


@dataclass(repr=False)
class Model:
    """A loaded model, as `saco.load` returns it."""

    spec: ModelSpec
    backbone: Backbone
    vae: Vae
    sampler: Sampler
    batch_size: int  # the maximum
    directory: Path
    memory_budget: int | None = None  # in bytes per batch; if None, only batch_size limits a batch

    def __repr__(self) -> str:
        height, width = self.size
        return f"<Model {self.identity}: {height} x {width} pixels, {self.scale_count} scales, on {self.device}>"

    @property
    def identity(self) -> str:
        """The model's name and the fingerprint of its weights, as "name@fingerprint"."""
        return self.backbone.identity

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.backbone.device

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The height and width of each scale's token map, from coarse to fine. Scale k has `grids[k - 1]`."""
        return self.backbone.grids

    @property
    def scale_count(self) -> int:
        """The number of scales, which is also the number of the last scale."""
        return self.backbone.scale_count

    @property
    def bit_count(self) -> int:
        """The number of bits per token."""
        return self.backbone.bit_count

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the generated images, in pixels."""
        height, width = self.spec.grids[-1]
        return height * self.spec.pixels_per_token, width * self.spec.pixels_per_token

    def list_aspect_ratio_variants(self) -> list["Model"]:
        """Return one model for each supported aspect ratio. They share this model's weights."""
        variants = []
        for schedule in list_aspect_ratio_schedules(self.spec.schedule):
            spec = self.spec.with_schedule(schedule)
            backbone = replace(self.backbone, schedule=schedule, pyramid=spec.pyramid)
            variants.append(replace(self, spec=spec, backbone=backbone))
        return variants

    def compute_batch_size(self, method: Method | None = None, last_scale: int | None = None) -> int:
        """Return how many images fit in `memory_budget` with the branches and weights of `method`."""
        if self.memory_budget is None:
            return self.batch_size
        method, backbone = method or Method(), self.backbone
        available_bytes = self.memory_budget
        if backbone.device.type != "cpu" and method.prepare(backbone).transformer is not backbone.transformer:
            available_bytes -= backbone.parameter_bytes  # the method holds a tuned copy of the weights

        branch_count = 2 + len(method.branches) + len(method.toward)
        sampling_bytes = estimate_bytes_per_image(self.spec, backbone.dtype.itemsize, branch_count, last_scale)
        height, width = self.spec.grids[:last_scale][-1]
        hidden_state_count = len(method.get_state_blocks(backbone.block_count))
        hidden_state_bytes = hidden_state_count * height * width * backbone.hidden_size * torch.float32.itemsize
        image_count = available_bytes // (sampling_bytes + hidden_state_bytes)
        return min(max(image_count, 1), self.batch_size)

    def start(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int],
        method: Method | None = None,
        last_scale: int | None = None,
        *,
        sensitive: bool = False,
    ) -> Drawing:
        """Return one batch to be sampled scale by scale, up to `last_scale`. See `generate` for the other arguments."""
        requests = build_requests(_to_list(prompts, "prompts"), _to_list(seeds, "seeds"), sensitive)
        return self.start_requests(requests, method, last_scale)

    def start_requests(
        self, requests: Sequence[GenerationRequest], method: Method | None = None, last_scale: int | None = None
    ) -> Drawing:
        """Like `start`, for requests that are already validated."""
        if method is not None and validate_method(method).supervises:
            raise SacoError(
                f"Model.start() does not support method={type(method).__name__}, which overrides supervise(). "
                "Use Model.generate()."
            )
        return Drawing(self.backbone, requests, self.sampler, method, last_scale, codec=self)

    def generate(
        self,
        prompts: Sequence[str],
        seeds: Sequence[int] | None = None,
        method: Method | None = None,
        *,
        sensitive: bool = False,
        decode: bool = True,
    ) -> list[Generation]:
        """Generate one image per prompt.

        - `prompts`: a list of texts. If the safety rules refuse any of them, this raises `SafetyError` and generates
          nothing.
        - `seeds`: one integer from 0 to 2^63 - 1 per prompt. The default is 0, 1, 2, ...
        - `method`: the concept removal method. The default leaves the model unchanged.
        - `sensitive`: marks the prompts as a sensitive set, even if they have no sensitive term.
        - `decode`: if false, the results have token maps but no `image`.

        Returns one `Generation` per prompt, in order.
        """
        prompts = _to_list(prompts, "prompts")
        seeds = _to_list(range(len(prompts)) if seeds is None else seeds, "seeds")
        return self.generate_requests(build_requests(prompts, seeds, sensitive), method, decode=decode)

    def generate_requests(
        self, requests: Sequence[GenerationRequest], method: Method | None = None, *, decode: bool = True
    ) -> list[Generation]:
        """Like `generate`, for requests that are already validated."""
        method = Method() if method is None else validate_method(method)
        batch_size = self.compute_batch_size(method)
        batches = map_batches(partial(self._generate_batch, method), requests, batch_size, "Generating")
        results = [result for batch in batches for result in batch]
        for result in results:
            if not decode or result.withheld:
                result.image = None
            elif result.image is None:  # a method that classifies the pixels has decoded them already
                from PIL import Image  # imported here, so that sampling works without Pillow

                result.image = Image.fromarray(self.decode(result.tokens))
            result.censor_image_display()
        return results

    def _generate_batch(self, method: Method, requests: Sequence[GenerationRequest]) -> list[Generation]:
        drawing = Drawing(self.backbone, requests, self.sampler, method, codec=self)
        is_ungated = has_ungated_sensitive_entry(method)
        results = []
        # `supervise` may construct its own results, so their sensitivity is derived again from the requests.
        for result, request, rewritten in zip(run_method(method, drawing), requests, drawing.requests, strict=True):
            sensitive_prompt = rewritten.sensitive or result.sensitive_prompt
            results.append(
                replace(
                    result,
                    prompt=request.prompt,
                    batch_size=len(requests),
                    sensitive=sensitive_prompt or is_ungated or result.sensitive,
                    sensitive_prompt=sensitive_prompt,
                )
            )
        return results

    def decode(self, tokens: TokenMaps) -> RgbImage:
        """Decode the token maps of one image.

        - `tokens`: one bool h x w x bits array per scale, as in `Generation.tokens`.

        Returns RGB pixels, uint8 height x width x 3.
        """
        # Images are decoded one at a time, so that their pixels never depend on the batch.
        token_maps = [torch.tensor(np.asarray(token_map), device=self.device)[None] for token_map in tokens]
        return self.decode_features(self.backbone.pyramid.compute_features(token_maps)[0])

    @torch.inference_mode()
    def decode_features(self, features: Tensor) -> RgbImage:
        """Decode the latent features of one image, float channels x H x W."""
        return self._decode_chunk(features[None])[0]

    @property
    def _vae_batch_size(self) -> int:
        height, width = self.size
        return max(MAX_VAE_BATCH_PIXELS // (height * width), 1)

    @torch.inference_mode()
    def decode_batch(self, features: Tensor) -> list[RgbImage]:
        """Decode B x channels x H x W. It is faster than `decode_features`, but may round a pixel differently."""
        return [image for chunk in features.split(self._vae_batch_size) for image in self._decode_chunk(chunk)]

    def _decode_chunk(self, features: Tensor) -> NDArray[np.uint8]:
        images = self.vae.decode(features)
        if images.isnan().any():
            raise SacoError("The decoded image is not finite. The VAE's weights may be corrupt.")
        return to_pixels(images).cpu().numpy()

    @torch.inference_mode()
    def encode(self, images: Sequence[RgbImage]) -> list[Tensor]:
        """Encode B images of the model's `size` as one bool B x h x w x bits token map per scale."""
        pixels = torch.tensor(np.stack(images), device=self.device)
        latents = [self.vae.encode(from_pixels(chunk)) for chunk in pixels.split(self._vae_batch_size)]
        token_maps, _ = self.backbone.pyramid.quantize_latent(torch.cat(latents))
        return token_maps
