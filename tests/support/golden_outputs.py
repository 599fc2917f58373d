"""Computes every tensor of a reference case with the code that generation uses."""

import re
from types import SimpleNamespace

import torch

from saco import NegativePrompt, Sampler
from saco.core.images import to_pixels
from saco.engine.backbone import Backbone
from saco.engine.hooks import PROMPT, UNCONDITIONAL
from saco.engine.loop import Drawing
from saco.engine.method import Method
from saco.engine.pyramid import Pyramid
from saco.engine.request import GenerationRequest
from saco.infinity.schedules import Schedule, official_schedule


def _flatten_maps(token_maps):
    return torch.cat([scale[0].flatten(0, 1) for scale in token_maps])


def _split_into_maps(bits, grids):
    bits_by_scale = bits.bool().split([height * width for height, width in grids])
    return [scale_bits.view(1, *grid, -1) for scale_bits, grid in zip(bits_by_scale, grids, strict=True)]


class ForcedTokens(Method):
    """Replaces the sampled tokens with `token_maps`."""

    def __init__(self, token_maps):
        self.token_maps = token_maps

    def edit(self, step, tokens):
        return self.token_maps[step.scale - 1]


class RecordingSampler(Sampler):
    """Records the logits that bits are sampled from, after guidance and temperature."""

    def compute_bit_probabilities(self, logits):
        vars(self).setdefault("recorded_logits", []).append(logits)
        return super().compute_bit_probabilities(logits)


class ModelCase:
    def __init__(self, golden, case, reference, dtype):
        self.golden, self.case, self.reference, self.dtype = golden, case, reference, dtype
        self.entry = golden.index["models"][case["model"]]
        self.grids = tuple(map(tuple, case["scales"]))
        schedule = Schedule(self.grids, tuple(case["rope_grid"]))
        official = official_schedule("1M", float(case["ratio"]))
        assert (official.grids[: len(self.grids)], official.rope_grid) == (schedule.grids, schedule.rope_grid)
        patch = 2 if self.entry["patchify"] else 1
        pyramid = Pyramid(self.grids, self.entry["bits_per_token"] // patch**2, patch)
        text = SimpleNamespace(encode=lambda names: [reference[name] for name in names])
        self.backbone = Backbone("golden", golden.get_transformer(case["model"], dtype), text, schedule, pyramid)
        self.forced_maps = _split_into_maps(reference["path.bits"], self.grids) if "path.bits" in reference else None

    def has_reference(self, pattern):
        return any(re.search(pattern, name) for name in self.reference)

    def flatten_logits(self, token_maps):
        return _flatten_maps(token_maps).flatten(1)[:: self.case.get("token_stride", 1)]

    def run_forced(self, sampler, second_branch, suffix):
        """Sample with the tokens forced to path.bits. `second_branch` is "uncond" or "negative"."""
        method = ForcedTokens(self.forced_maps) + (
            NegativePrompt("negative") if second_branch == "negative" else Method()
        )
        transformer, blocks, attention_captures = self.backbone.transformer, [], []
        hooks = [
            block.register_forward_hook(lambda _, __, output: blocks.append(output)) for block in transformer.blocks
        ]
        hooks.append(
            transformer.register_forward_pre_hook(lambda _, arguments: attention_captures.append(arguments[5]))
        )
        drawing = Drawing(self.backbone, [GenerationRequest("text", 0)], sampler, method)
        steps = [
            drawing.advance("probabilities" if self.has_reference(rf"xattn.*s{scale_index}$") else None)
            for scale_index in range(len(self.grids))
        ]
        for hook in hooks:
            hook.remove()
        stride, depth = self.case.get("feature_stride", 1), len(transformer.blocks)
        outputs = {
            "path.logits_cond": self.flatten_logits(step.logits[PROMPT] for step in steps),
            f"path.logits_mixed{suffix}": self.flatten_logits(sampler.recorded_logits),
            "path.features": drawing.features[0, :, ::stride, ::stride],
        }
        if UNCONDITIONAL in steps[0].logits:
            outputs[f"path.logits_{second_branch}"] = self.flatten_logits(step.logits[UNCONDITIONAL] for step in steps)
        if second_branch == "uncond" and len(steps) > 1:
            outputs["debug.blocks.s1"] = torch.stack(blocks[depth : 2 * depth])
        lengths = (
            len(self.reference["text"]),
            len(self.reference["negative" if second_branch == "negative" else "text"]),
        )
        for scale_index, step in enumerate(steps):
            if step.attention is not None:
                outputs[f"path.xattn_cond.s{scale_index}"] = step.attention[:, 0, ..., : lengths[0]].flatten(1, 2)
                outputs[f"path.xattn_{second_branch}.s{scale_index}"] = torch.stack(
                    attention_captures[scale_index].layers
                )[:, -1, :, : lengths[1]]
        return outputs

    def compute_guided_outputs(self):
        case, outputs = self.case, {}
        cfg, tau = case.get("cfg", 2), case.get("tau", 1)
        if self.has_reference("per_scale"):
            outputs |= self.run_forced(
                RecordingSampler(case["cfg_per_scale"], case["tau_per_scale"]), "uncond", "_per_scale"
            )
        if self.has_reference(r"_negative"):
            outputs |= self.run_forced(RecordingSampler(cfg, tau), "negative", "_negative")
        if self.has_reference(r"_cond|_uncond|_mixed$|path.features|blocks"):
            outputs |= self.run_forced(RecordingSampler(cfg, tau), "uncond", "")
        return outputs

    def compute_teacher_forced_outputs(self):
        transformer, text = self.backbone.transformer, self.reference["text"]
        conditioning = transformer.compute_conditioning([text, transformer.get_unconditional_text(text)])
        outputs = {
            "debug.pooled": conditioning.pooled,
            "debug.memory": conditioning.memory,
            "debug.modulation": conditioning.modulation[:, 0],
        }
        if self.forced_maps:
            inputs = self.backbone.pyramid.compute_scale_inputs(self.forced_maps)
            outputs["path.inputs"] = torch.cat(inputs, 1)[0]
        if self.has_reference("teacher"):
            texts = [
                self.reference[name] for name in ("text", "negative")[: len(self.reference["path.logits_teacher"])]
            ]
            inputs = [scale.expand(len(texts), -1, -1) for scale in inputs]
            logits = transformer(transformer.compute_conditioning(texts), self.backbone.schedule, inputs)
            outputs["path.logits_teacher"] = logits.flatten(2)[:, :: self.case.get("token_stride", 1)]
        return outputs

    def compute_greedy_outputs(self):
        if not self.has_reference("greedy"):
            return {}
        sampler = RecordingSampler(self.case["cfg"], self.case["tau"], top_k=1)
        drawing = Drawing(self.backbone, [GenerationRequest("text", 0)], sampler).finish()
        outputs = {
            "greedy.bits": _flatten_maps(drawing.tokens),
            "greedy.margin": _flatten_maps(sampler.recorded_logits).diff()[..., 0],
            "greedy.features": drawing.features[0],
        }
        if self.has_reference("greedy.image"):
            image = self.golden.get_vae(self.entry["vae"], self.dtype).decode(drawing.features)
            outputs |= {"greedy.image": image[0], "greedy.image_bgr_u8": to_pixels(image)[0].flip(-1)}
        return outputs


def _compute_vae_outputs(golden, case, reference, dtype):
    vae, outputs = golden.get_vae(case["vae"], dtype), {}
    if "decode.latent" in reference:
        outputs["decode.image"] = vae.decode(reference["decode.latent"][None])[0]
    if "encode.image" in reference:
        latent = vae.encode(reference["encode.image"][None])
        pyramid = Pyramid(tuple(map(tuple, case["encode_scales"])), vae.shape.channels)
        token_maps, _ = pyramid.quantize_latent(latent)
        outputs |= {
            "encode.latent": latent[0],
            "encode.bits": _flatten_maps(token_maps),
            "encode.features": pyramid.compute_features(token_maps)[0],
        }
    if "quantise.latent" in reference:
        patch = 16 // vae.shape.stride
        pyramid = Pyramid(
            tuple((h // patch, w // patch) for h, w in case["quantise_scales"]), vae.shape.channels, patch
        )
        token_maps, _ = pyramid.quantize_latent(reference["quantise.latent"][None])
        outputs["quantise.token_bits"] = _flatten_maps(token_maps)
        outputs["quantise.inputs"] = torch.cat(pyramid.compute_scale_inputs(token_maps), 1)[0]
        outputs["quantise.features"] = pyramid.compute_features(token_maps)[0]
    return outputs


def _compute_sampler_outputs(reference):
    outputs = {}
    for name in reference.keys() - {"logits"}:
        top_k, top_p = re.fullmatch(r"probs\.k(\d+)_p([\d.]+)", name).groups()
        probabilities = Sampler(top_k=int(top_k), top_p=float(top_p)).compute_bit_probabilities(reference["logits"])
        outputs[name] = torch.stack((1 - probabilities, probabilities), -1)
    return outputs


@torch.inference_mode()
def compute_outputs(golden, name, reference, dtype=torch.float32):
    case = golden.index["cases"][name]
    if "model" in case:
        model = ModelCase(golden, case, reference, dtype)
        return model.compute_guided_outputs() | model.compute_teacher_forced_outputs() | model.compute_greedy_outputs()
    if "vae" in case:
        return _compute_vae_outputs(golden, case, reference, dtype)
    return _compute_sampler_outputs(reference)
