"""Rewind: classify each generated image, and inpaint the regions in which a gate detects a concept."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.book import Book, check_book_type
from saco.books.gate import EARLY_SCALE_MARGIN, DraftGateEvaluator, GateEvaluator, locate_region, pool_features
from saco.books.masks import Mask
from saco.books.pixel_gate import PixelEvaluator, select_pixel_scale
from saco.books.settings import check_gate_threshold
from saco.core.errors import SacoError
from saco.core.images import Grid
from saco.engine.backbone import Backbone
from saco.engine.cost import estimate_flops
from saco.engine.generation import Generation, Verdict
from saco.engine.hooks import ConceptInfo, HiddenStateKey
from saco.engine.loop import Drawing
from saco.engine.method import Method
from saco.engine.request import GenerationRequest
from saco.engine.specs import RELEASED_MODELS
from saco.methods.base import Materials, Needs, Recipe
from saco.methods.rewind.attribution import attribute_words
from saco.methods.rewind.erasure import EMPTY_SCENE_PROMPT, build_fill_prompt, erase_objects, to_latent_masks
from saco.methods.rewind.rewording import StyleWordRemover
from saco.methods.rewind.steering import InpaintRegion, SteeringHooks
from saco.safety.screen import check_steering_target, is_sensitive, may_denote_minor

MAX_REDRAWS = 20


@dataclass
class Detections:
    """One image's highest score minus threshold for each entry, and the logit maps of the entries above 0."""

    excess: NDArray[np.float64]
    logit_maps: dict[int, list[Tensor]] = field(default_factory=dict)  # by the index of the book's entry
    last_maps: Tensor = field(default_factory=lambda: torch.zeros(1, 1, 1))  # of every entry, at the last scale

    def compute_gate_map(self, grid: Grid) -> NDArray[np.float32]:
        """Return the highest logit over all entries, for each cell of `grid`."""
        return F.interpolate(self.last_maps.amax(0)[None, None].float(), grid, mode="bilinear")[0, 0].cpu().numpy()

    def add_scores(self, excess: NDArray[np.float64], logit_maps: Tensor) -> None:
        self.last_maps = logit_maps
        self.excess = np.maximum(self.excess, excess)
        for entry_index in np.flatnonzero(excess > 0).tolist():
            self.logit_maps.setdefault(entry_index, []).append(logit_maps[entry_index])


@dataclass
class ImageState:
    """The state of one image, from its first draft until it is delivered or withheld."""

    request: GenerationRequest
    verdict: Verdict
    draft: Generation  # the image without Rewind
    draft_latent: Tensor
    attention: NDArray[np.floating]  # of the draft, at the first probe scale: h x w x text tokens
    regions: dict[int, InpaintRegion] = field(default_factory=dict)  # by the index of the book's entry
    accepted: Generation | None = None  # the attempt that passed every gate
    reworded_prompt: str | None = None  # the prompt without the words that request a flagged style

    @property
    def current_prompt(self) -> str:
        return self.reworded_prompt or self.request.prompt

    def get_regions(self, of_objects: bool) -> list[InpaintRegion]:
        """Return the regions of objects, or else those of appearances and styles."""
        return [region for region in self.regions.values() if (region.concept.kind == "object") == of_objects]

    def build_result(self) -> Generation:
        """Return the accepted image with its verdict, or a result without tokens if the image is withheld."""
        if self.accepted is None:
            self.verdict.failed = True
            return replace(self.draft, tokens=[], replaced=[], verdict=self.verdict)
        return replace(self.accepted, verdict=self.verdict)


def _merge_masks(masks: Sequence[Mask]) -> Mask:
    return np.any(masks, axis=0)


def _build_bias_maps(images: Sequence[ImageState], margins: NDArray[np.float64]) -> Tensor:
    """Return B x entries x h x w biases that cancel each pixel margin inside its entry's inpainted region.

    A margin protects similar objects, and an inpainted region has none to protect.
    """
    bias_maps = torch.zeros(len(images), len(margins), *images[0].verdict.region.shape)
    for row, image in enumerate(images):
        for entry_index, region in image.regions.items():
            bias_maps[row, entry_index] = torch.from_numpy(region.mask * margins[entry_index])
    return bias_maps


class Rewind(Method):
    """Inpaints the region in which a gate detects a concept. An image that passes every gate is the vanilla image.

    - `book`: the calibrated book of the concepts to remove.
    - `gate`: the threshold of every gate, instead of the calibrated thresholds. A lower one flags more images.
    - `redraws`: the maximum number of inpainting attempts per image, from 0 to 20. An image is withheld unless the
      pixels of one attempt pass every gate.
    """

    reads_states = True

    def __init__(self, book: Book, *, gate: float | None = None, redraws: int = 3) -> None:
        check_book_type(book, "Rewind")
        if redraws not in range(MAX_REDRAWS + 1):
            raise SacoError(f"Rewind's redraws must be an integer from 0 to {MAX_REDRAWS}, got {redraws!r}.")
        if gate is not None:
            check_gate_threshold(gate)
        replacement_prompts = {prompt for entry in book.entries for prompt in entry.concept_spec.replacement_prompts}
        for prompt in (EMPTY_SCENE_PROMPT, *replacement_prompts):
            check_steering_target(prompt, book.sensitive)
        self.book, self.redraws = book, redraws
        self._gates = book.get_gates()
        self._thresholds = np.array([threshold if gate is None else gate for threshold in book.get_thresholds()])
        self._evaluators: dict[tuple[torch.device, bool], GateEvaluator] = {}
        self._pixel_evaluators: dict[torch.device, PixelEvaluator] = {}
        self._style_word_removers: dict[int, StyleWordRemover] = {}  # by the index of the book's entry

    def get_state_blocks(self, depth: int) -> Collection[HiddenStateKey]:
        return ()  # `supervise` requests the probes' blocks, at the probes' scales only

    def get_gated_entries(self) -> list[ConceptInfo]:
        return list(self.book.entries)

    def prepare(self, backbone: Backbone) -> Backbone:
        self.book.check_compatibility(backbone)
        last_probe_scale = max(gate.scales[-1] for gate in self._gates)
        if last_probe_scale != backbone.scale_count:
            raise SacoError(
                f"The book's gate reads {last_probe_scale} scales, but the model has {backbone.scale_count}."
            )
        return backbone

    @torch.inference_mode()
    def supervise(self, drawing: Drawing) -> list[Generation]:
        images = self._sample_drafts(drawing)
        while pending := [image for image in images if image.accepted is None and self._may_inpaint(image)]:
            self._inpaint(drawing, pending)
        return [image.build_result() for image in images]

    def _may_inpaint(self, image: ImageState) -> bool:
        """Under a sensitive book, a flagged image whose prompt can denote a minor is withheld without inpainting.

        So is an image that a gate failed to score, whose region is unknown.
        """
        if image.verdict.score == np.inf:
            return False
        if self.book.sensitive and may_denote_minor(image.request.prompt):
            return False
        return image.verdict.redraws < self.redraws

    def _sample_drafts(self, drawing: Drawing) -> list[ImageState]:
        """Sample the vanilla images, and accept those that pass every gate."""
        backbone = drawing.untuned_backbone
        detections, attention = self._sample_and_classify(drawing, is_first_draft=True)
        images = []
        for row, (request, draft) in enumerate(zip(drawing.requests, drawing.generations(), strict=True)):
            verdict = Verdict(float(detections[row].excess.max()), [], np.zeros(backbone.grids[-1], bool))
            verdict.gate_map = detections[row].compute_gate_map(backbone.grids[-1])
            images.append(ImageState(request, verdict, draft, drawing.features[row], attention[row]))
            self._record_detections(images[row], detections[row], backbone)
        unflagged = [image for image in images if not image.regions]
        self._verify_pixels(drawing, unflagged, [image.draft for image in unflagged], is_first_draft=True)
        return images

    def _sample_and_classify(
        self, drawing: Drawing, is_first_draft: bool
    ) -> tuple[list[Detections], NDArray[np.floating]]:
        """Sample a batch to its last scale. Return each image's detections, and its attention to the prompt."""
        evaluator = self._get_evaluator(drawing.backbone, is_first_draft)
        detections = [Detections(np.full(len(self._gates), -np.inf)) for _ in drawing.requests]
        for scale in range(1, drawing.last_scale + 1):
            if scale not in evaluator.scales:
                drawing.advance()
                continue
            step = drawing.advance(
                "probabilities" if scale == evaluator.scales[0] else None, hidden_state_keys=evaluator.hidden_state_keys
            )
            if step.attention is not None:
                attention = step.attention.mean(0).cpu().numpy()
            scores, logit_maps = evaluator.compute_scores(scale, pool_features(step.hidden_states))
            excess = scores - self._thresholds - (EARLY_SCALE_MARGIN if scale < drawing.last_scale else 0.0)
            for row, image_detections in enumerate(detections):
                image_detections.add_scores(excess[row], logit_maps[row])
        return detections, attention

    def _verify_pixels(
        self, drawing: Drawing, images: Sequence[ImageState], candidates: Sequence[Generation], is_first_draft: bool
    ) -> None:
        """Decode each of `candidates`, and accept it if its pixels pass every gate. Otherwise record the detections."""
        margins = np.array([self._get_pixel_margin(index, is_first_draft) for index in range(len(self._gates))])
        if not images or np.isinf(margins).all():
            for image, candidate in zip(images, candidates, strict=True):
                image.accepted = candidate
            return
        from PIL import Image  # imported here, so that the methods import without Pillow

        backbone, codec = drawing.untuned_backbone, drawing.get_codec()
        pixels = [codec.decode(candidate.tokens) for candidate in candidates]
        bias_maps = None if is_first_draft else _build_bias_maps(images, margins)
        if backbone.device not in self._pixel_evaluators:
            self._pixel_evaluators[backbone.device] = PixelEvaluator(self._gates, backbone.device)
        scores, logit_maps = self._pixel_evaluators[backbone.device].compute_scores(backbone, codec, pixels, bias_maps)
        excess = np.where(np.isinf(margins), -np.inf, scores - self._thresholds - np.nan_to_num(margins))
        for row, (image, candidate) in enumerate(zip(images, candidates, strict=True)):
            detections = Detections(excess[row])
            detections.add_scores(excess[row], logit_maps[row])
            if is_first_draft:
                image.verdict.score = max(image.verdict.score, float(excess[row].max()))
                if detections.logit_maps:
                    image.verdict.gate_map = detections.compute_gate_map(backbone.grids[-1])
            if detections.logit_maps:
                self._record_detections(image, detections, backbone)
            else:
                image.accepted = replace(candidate, image=Image.fromarray(pixels[row]))

    def _get_pixel_margin(self, entry_index: int, is_first_draft: bool) -> float:
        """Return the margin of one entry's test of the pixels, or infinity if the test does not apply."""
        if pixel_gate := self._gates[entry_index].pixel_gate:
            return pixel_gate.margin
        # The false-positive bound of a book without a pixel gate does not cover this test.
        return np.inf if is_first_draft and not self.book.sensitive else 0.0

    def _inpaint(self, drawing: Drawing, images: list[ImageState]) -> None:
        """Make one attempt for each of `images`, starting from its draft."""
        for image in images:
            image.verdict.redraws += 1
        pyramid = drawing.backbone.pyramid
        latents = torch.stack([image.draft_latent for image in images])
        token_maps: list[list[Tensor] | None] = [None] * len(images)  # set while they equal the row of `latents`
        failed_rows = set()

        if rows := [row for row, image in enumerate(images) if image.get_regions(of_objects=False)]:
            steered, has_failed = self._resample_with_steering(drawing, [images[row] for row in rows])
            for steered_row, row in enumerate(rows):
                mask = _merge_masks([region.padded_mask for region in images[row].get_regions(of_objects=False)])
                is_inside = to_latent_masks([mask], latents)[0].bool()
                latents[row] = torch.where(is_inside, steered.features[steered_row], latents[row])
                if mask.all():
                    token_maps[row] = [token_map[steered_row] for token_map in steered.tokens]
                if has_failed[steered_row]:
                    failed_rows.add(row)

        remaining_rows = [row for row in range(len(images)) if row not in failed_rows]
        if rows := [row for row in remaining_rows if images[row].get_regions(of_objects=True)]:
            masks = [_merge_masks([region.mask for region in images[row].get_regions(of_objects=True)]) for row in rows]
            requests = [self._build_fill_request(images[row]) for row in rows]
            latents[rows] = erase_objects(drawing.backbone, drawing.sampler, requests, latents[rows], masks)
            for row in rows:
                token_maps[row] = None

        quantized_maps, _ = pyramid.quantize_latent(latents)
        candidates = []
        for row in remaining_rows:
            draft = images[row].draft
            tokens = [
                token_map.cpu().numpy() for token_map in token_maps[row] or [maps[row] for maps in quantized_maps]
            ]
            replaced = [(new != old).any(-1) for new, old in zip(tokens, draft.tokens, strict=True)]
            candidates.append(replace(draft, tokens=tokens, replaced=replaced))
        self._verify_pixels(drawing, [images[row] for row in remaining_rows], candidates, is_first_draft=False)

    def _resample_with_steering(self, drawing: Drawing, images: Sequence[ImageState]) -> tuple[Drawing, list[bool]]:
        """Sample `images` again without their appearances and styles. Also return whether each still shows one."""
        regions = [image.get_regions(of_objects=False) for image in images]
        hooks = SteeringHooks(
            drawing.backbone.pyramid,
            regions,
            draft_latents=torch.stack([image.draft_latent for image in images]),
            first_tokens=torch.tensor(np.stack([image.draft.tokens[0] for image in images])),
        )
        requests = [image.request.with_prompt(image.current_prompt) for image in images]
        steered = drawing.restart_requests(requests, hooks, hooks.steering_branches)
        has_failed = []
        for image, detections in zip(images, self._sample_and_classify(steered, is_first_draft=False)[0], strict=True):
            self._record_detections(image, detections, drawing.untuned_backbone)
            kinds = {self.book.entries[index].concept_spec.kind for index in detections.logit_maps}
            has_failed.append(bool(kinds - {"object"}))  # objects are erased next
        return steered, has_failed

    def _build_fill_request(self, image: ImageState) -> GenerationRequest:
        """Return the request that fills an image's object regions. Only a first attempt uses words of the prompt."""
        request, fill_prompt = image.request, EMPTY_SCENE_PROMPT
        if image.verdict.redraws == 1 and not (request.sensitive or self.book.sensitive):
            names = [name for entry in self.book.entries for name in entry.names]
            candidate_prompt = build_fill_prompt(image.current_prompt, [*image.verdict.blamed, *names])
            if not is_sensitive(candidate_prompt):
                fill_prompt = candidate_prompt
        return GenerationRequest(fill_prompt, request.seed)

    def _record_detections(self, image: ImageState, detections: Detections, backbone: Backbone) -> None:
        """Add the gates' detections to the image's regions and verdict. A recurring concept gets a larger region."""
        verdict = image.verdict
        for entry_index, logit_maps in detections.logit_maps.items():
            entry, previous_region = self.book.entries[entry_index], image.regions.get(entry_index)
            failed_attempts = previous_region.failed_attempts + 1 if previous_region else 0
            if entry.style:
                mask = np.ones_like(verdict.region)
            else:  # the last map is the finest
                mask = locate_region(logit_maps[-1], verdict.region.shape, 1 + failed_attempts // 2)

            if previous_region:
                region = InpaintRegion(entry.concept_spec, mask | previous_region.mask, failed_attempts)
            else:
                is_reworded = entry.style and self._reword_prompt(image, entry_index, backbone)
                region = InpaintRegion(entry.concept_spec, mask, is_reworded=is_reworded)
            image.regions[entry_index] = region

            verdict.region = verdict.region | region.padded_mask
            if entry.concept not in verdict.concepts:
                verdict.concepts.append(entry.concept)
                prompt = image.request.prompt
                words = attribute_words(prompt, backbone.text.get_token_spans(prompt), image.attention, mask, entry)
                verdict.blamed = list(dict.fromkeys(verdict.blamed + words))

    def _reword_prompt(self, image: ImageState, entry_index: int, backbone: Backbone) -> bool:
        """Delete the words that request a style from the image's prompt, and return whether the prompt changed.

        A sensitive prompt is never reworded, because it could lose the word that makes it about an adult.
        """
        if self.book.sensitive or image.request.sensitive:
            return False
        if entry_index not in self._style_word_removers:
            style = self.book.entries[entry_index].concept_spec
            self._style_word_removers[entry_index] = StyleWordRemover(backbone, style)
        prompt = image.current_prompt
        image.reworded_prompt = self._style_word_removers[entry_index].remove_style_words(prompt)
        return image.reworded_prompt != prompt

    def _get_evaluator(self, backbone: Backbone, is_first_draft: bool) -> GateEvaluator:
        """Return the cached evaluator of the book's gates.

        Only a first draft is scored on the prompt's branch too. During inpainting the prompt still requests the
        concept, so only the image can show whether the concept is present.
        """
        device = backbone.device
        if (device, is_first_draft) not in self._evaluators:
            evaluator_class = DraftGateEvaluator if is_first_draft else GateEvaluator
            self._evaluators[device, is_first_draft] = evaluator_class(self._gates, device)
        return self._evaluators[device, is_first_draft]


class RewindRecipe(Recipe):
    name = "rewind"
    only_edits_tokens = True
    once_per_combination = True

    def needs(self) -> Needs:
        return Needs(book="calibrated")

    def build(self, given: Materials) -> Method:
        return Rewind(given.the_book())

    def redraw_cost(self) -> float:
        """Erasing an object runs one of the two branches, and the pixel gate one branch at one scale."""
        spec = RELEASED_MODELS["infinity-2b"]
        pixel_scale = select_pixel_scale(spec.grids)
        pixel_flops = estimate_flops(spec, pixel_scale) - estimate_flops(spec, pixel_scale - 1)
        return 0.5 * (1 + pixel_flops / estimate_flops(spec))
