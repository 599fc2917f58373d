"""CLIP through open_clip: image and text embeddings, and patch features for MSR."""

import copy
import hashlib
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saco.core.errors import SacoError, wrap_load_errors
from saco.core.images import RgbImage
from saco.core.kernels import replace_linear_layers

MAX_CACHED_BATCHES = 256
MAX_CACHED_TEXTS = 4096
QUICK_GELU_SCALE = 1.702


def _fold_quick_gelu(network: nn.Module) -> None:
    """Fuse QuickGELU into the preceding linear layer, using x * sigmoid(a x) = silu(a x) / a."""
    from open_clip.transformer import QuickGELU

    for module in network.modules():
        if isinstance(getattr(module, "gelu", None), QuickGELU):
            mlp: Any = module
            mlp.c_fc.weight *= QUICK_GELU_SCALE
            mlp.c_fc.bias *= QUICK_GELU_SCALE
            mlp.c_proj.weight /= QUICK_GELU_SCALE
            mlp.c_fc.activation = "swish"
            mlp.gelu = nn.Identity()


class _PatchEmbedding(nn.Module):
    """A convolution with non-overlapping windows, computed as one matrix product, which is faster on a CPU."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.patch_size = convolution.kernel_size[0]

    def forward(self, pixels: Tensor) -> Tensor:
        size = self.patch_size
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        return F.linear(patches.flatten(3), self.weight.flatten(1)).permute(0, 3, 1, 2)


def _build_embedding_encoder(visual: Any) -> nn.Module:
    """Return a copy of `visual` that shares its weights, and whose last MLP skips patches that pooling ignores."""
    encoder = copy.deepcopy(visual, {id(weight): weight for weight in visual.parameters()})
    if visual.pool_type == "tok" and visual.attn_pool is None:
        encoder.transformer.resblocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    return encoder


class Clip:
    """An open_clip ViT model. Its image encoder runs in `dtype`, and all results are float32 tensors on the CPU."""

    def __init__(self, model: str, pretrained: str | None, device: torch.device, dtype: torch.dtype) -> None:
        import open_clip
        from open_clip.transformer import VisionTransformer

        if pretrained == "openai" and not model.endswith("-quickgelu"):
            raise SacoError(f"OpenAI's weights need the model {model}-quickgelu; {model} has another activation.")
        # Unlike create_model, this function raises an error if there are no weights.
        with wrap_load_errors(f"CLIP {model} ({pretrained})"):
            self.network, self._preprocess = open_clip.create_model_from_pretrained(model, pretrained, device=device)
        self.network.eval().requires_grad_(False)
        if not isinstance(self.network.visual, VisionTransformer):
            raise SacoError(f"MSR needs patch features, so CLIP must be one of open_clip's ViT models, not {model}.")
        replace_linear_layers(self.network)
        _fold_quick_gelu(self.network)
        self.network.visual.conv1 = _PatchEmbedding(self.network.visual.conv1)
        self.network.visual.to(dtype)
        self.device = device
        self.dtype = dtype
        self.embed_text = lru_cache(maxsize=MAX_CACHED_TEXTS)(self._encode_text)
        self._embedding_encoder = _build_embedding_encoder(self.network.visual)
        self._tokenizer = open_clip.get_tokenizer(model)
        self._embedding_cache: dict[Hashable, Tensor] = {}

    @torch.inference_mode()
    def _encode_text(self, text: str) -> Tensor:
        is_causal = getattr(self.network, "attn_mask", None) is not None
        if is_causal and self.network.text_pool_type == "argmax":
            return self.embed_unpadded_texts([text])[0]
        return self.network.encode_text(self._tokenizer([text]).to(self.device), normalize=True)[0].cpu()

    @torch.inference_mode()
    def embed_unpadded_texts(self, texts: Sequence[str]) -> Tensor:
        """Return normalized embeddings (n x width), skipping the padding. The text encoder must be causal."""
        network = self.network
        tokens = self._tokenizer(list(texts)).to(self.device)
        end_indices = tokens.argmax(1)
        length = int(end_indices.max()) + 1
        hidden = network.token_embedding(tokens[:, :length]) + network.positional_embedding[:length]
        hidden = network.ln_final(network.transformer(hidden, attn_mask=network.attn_mask[:length, :length]))
        pooled = hidden[torch.arange(len(hidden)), end_indices]
        projection = network.text_projection
        return F.normalize(projection(pooled) if callable(projection) else pooled @ projection).cpu()

    def _preprocess_images(self, images: Sequence[RgbImage]) -> Tensor:
        from PIL import Image  # imported here, so that the engine works without Pillow

        pixels = [self._preprocess(Image.fromarray(image)) for image in images]
        return torch.stack(pixels).to(self.device, self.dtype)

    @torch.inference_mode()
    def extract_image_features(self, images: Sequence[RgbImage]) -> tuple[Tensor, Tensor]:
        """Return unnormalized embeddings (n x width) and the last layer's patch features (n x patches x width)."""
        output = self.network.visual.forward_intermediates(
            self._preprocess_images(images), indices=1, normalize_intermediates=True, output_fmt="NLC"
        )
        return output["image_features"].float().cpu(), output["image_intermediates"][0].float().cpu()

    @torch.inference_mode()
    def embed_images(self, images: Sequence[RgbImage]) -> Tensor:
        """Return unnormalized embeddings (n x width)."""
        # The cache holds whole batches, so that rounding never depends on which images were embedded earlier.
        cache = self._embedding_cache
        key = tuple((image.shape, hashlib.sha256(image.tobytes()).digest()) for image in images)
        if key not in cache:
            cache[key] = self._embedding_encoder(self._preprocess_images(images)).float().cpu()
            if len(cache) > MAX_CACHED_BATCHES:
                del cache[next(iter(cache))]
        return cache[key]

    def compute_cosine(self, embedding: Tensor, text: str) -> float:
        return float(F.normalize(embedding, dim=0) @ self.embed_text(text))


def compute_patch_similarity(patches: Tensor, baseline_patches: Tensor) -> float:
    """Return the paper's MSR for one image: the mean cosine of corresponding patch features (patches x width)."""
    return float(F.cosine_similarity(patches, baseline_patches, dim=-1).mean())
