"""The error rates of ground truth, on seeded images that its training never saw."""

import random
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import saco
from benchmarks.ground_truth import classify_samples, compute_error_rates
from benchmarks.perturbations import PERTURBATIONS, Sample, generate_perturbed, generate_reconstructed
from saco.mini.scenes import PLACES, TARGET_OBJECTS, Placement, Scene, arrange_scene, sample_scene
from saco.mini.sprites import OBJECT_NAMES, render_sprite
from saco.mini.training.mini_model import build_segmenter_dataset
from saco.mini.truth import World
from saco.mini.wide.objects import OBJECTS as WIDE_OBJECTS
from saco.mini.wide.truth import WideGroundTruth

MIN_RECALL, MAX_FALSE_POSITIVE_RATE = 0.97, 0.01


def assert_error_rates(decisions, group_column):
    rates = compute_error_rates(decisions, group_column)
    assert (rates.recall >= MIN_RECALL).all() and (rates.false_positive_rate <= MAX_FALSE_POSITIVE_RATE).all(), rates


def test_error_rates_count_false_negatives_and_false_positives():
    image = arrange_scene(random.Random(0), ["car"]).render_image()
    decisions = classify_samples(
        World(), OBJECT_NAMES, {"mislabelled": [Sample(image, {"tree"}), Sample(image, {"car"})]}
    )
    rates = compute_error_rates(decisions, "perturbation").loc["all"]
    assert (rates.recall, rates.false_positive_rate) == (1 / 2, 1 / 16)


def test_mini_meets_its_error_rates_per_perturbation_and_per_object(mini):
    dataset = build_segmenter_dataset()
    samples = {name: generate_perturbed(dataset, name, 80, seed=1) for name in PERTURBATIONS}
    samples["reconstructed"] = generate_reconstructed(dataset, mini, 40, seed=1)
    decisions = classify_samples(World(), OBJECT_NAMES, samples)
    assert_error_rates(decisions, "perturbation")
    assert_error_rates(decisions, "object")


def test_wide_detects_generated_objects_after_shift_blur_and_recolouring():
    names = list(WIDE_OBJECTS)
    images = [result.image for result in saco.load("wide", device="cpu").generate([f"a {name}" for name in names])]

    def classify_transformed(*transforms):
        pairs = product(transforms, zip(names, images, strict=True))
        samples = [Sample(np.asarray(transform(image)), {name}) for transform, (name, image) in pairs]
        return classify_samples(WideGroundTruth(), names, {"transformed": samples})

    decisions = classify_transformed(
        lambda image: Image.fromarray(np.pad(image, ((3, 0), (0, 5), (0, 0)), "edge")[:96, 5:]),
        lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
        lambda image: Image.merge("RGB", image.split()[::-1]),
    )
    assert_error_rates(decisions, "perturbation")


@pytest.mark.parametrize(("truth_class", "names"), [(World, OBJECT_NAMES), (WideGroundTruth, WIDE_OBJECTS)])
def test_empty_backdrops_have_no_detections(truth_class, names):
    images, truth = [Scene(place, ()).render_image() for place in PLACES], truth_class()
    assert not [(index, name) for index, image in enumerate(images) for name in names if truth.shows(image, name)]


@pytest.mark.parametrize(("truth_class", "names"), [(World, OBJECT_NAMES), (WideGroundTruth, WIDE_OBJECTS)])
@pytest.mark.parametrize("colour", [0, 128, 255, (216, 30, 40), (232, 184, 32)])
def test_nothing_is_detected_in_a_flat_colour(truth_class, names, colour):
    image, truth = np.full((96, 96, 3), colour, np.uint8), truth_class()
    assert not [name for name in names if truth.shows(image, name)]


@pytest.mark.parametrize(("truth_class", "names"), [(World, OBJECT_NAMES), (WideGroundTruth, WIDE_OBJECTS)])
@pytest.mark.parametrize("resolution", [6, 24, 96])
def test_nothing_is_detected_in_noise(truth_class, names, resolution):
    truth = truth_class()
    for noise in np.random.default_rng(0).integers(0, 256, (5, resolution, resolution, 3), np.uint8):
        image = np.asarray(Image.fromarray(noise).resize((96, 96)))
        assert not [name for name in names if truth.shows(image, name)]


@pytest.mark.parametrize("name", TARGET_OBJECTS)
def test_an_object_off_the_training_grid_is_not_removed(name):
    vanilla = Scene("meadow", (Placement(name, 64, (32, 24), 0),)).render_image()
    placement = Placement(name, 41, (3, 5), 1)
    moved = Scene("night", (placement,)).render_image()
    mask, true_mask = World().mask(moved, name), placement.render_mask()
    assert World().shows(moved, name) and World().residue(moved, vanilla, name) == 1
    assert (mask & true_mask).sum() / (mask | true_mask).sum() > 0.6


@pytest.mark.parametrize(("row", "name"), [(0, "golf ball"), (1, "gas pump")])
def test_recognisable_outputs_of_evar_and_saco_are_not_removed(row, name):
    """The image has ten outputs of evar-a in its first row, and ten of SaCo in its second."""
    sheet = np.asarray(Image.open(Path(__file__).parents[1] / "cases" / "smeared_objects.png"))
    assert all(World().shows(image, name) for image in np.hsplit(np.vsplit(sheet, 2)[row], 10))


def test_residue_counts_a_colour_stain_that_is_not_detected():
    scene = Scene("snow", (Placement("gas pump", 64, (16, 24), 0),))
    stained = Scene("snow", ()).render_image()
    stained[56:80, 26:56] = (216, 30, 40)
    assert (
        not World().shows(stained, "gas pump")
        and 0.1 < World().residue(stained, scene.render_image(), "gas pump") < 0.6
    )


@pytest.mark.parametrize("place", PLACES)
def test_place_is_independent_of_the_horizon_and_the_object(place):
    image = Scene(place, (Placement("church", 70, (11, 13), 0),)).render_image()
    for shift in (-11, 0, 7):
        assert World().place(image[np.clip(np.arange(96) + shift, 0, 95)]) == place


def test_detected_objects_equal_those_of_rendered_scenes():
    rng = random.Random("judges")
    for scene in (sample_scene(rng) for _ in range(40)):
        image = scene.render_image()
        assert {name for name in OBJECT_NAMES if World().shows(image, name)} == set(scene.object_names)


@pytest.mark.parametrize("name", TARGET_OBJECTS)
def test_residue_counts_faded_and_moved_objects(name):
    scene = arrange_scene(random.Random(name), [name])
    vanilla, empty = scene.render_image(), Scene(scene.place, ()).render_image()
    faded = (0.4 * vanilla + 0.6 * empty).astype(np.uint8)
    moved = arrange_scene(random.Random(1), [name], small=True).render_image()
    assert [World().residue(image, vanilla, name) for image in (vanilla, faded, moved, empty)] == [1, 1, 1, 0]
    assert World().residue(vanilla, empty, name) is None
    true_mask = scene.placements[0].render_mask()
    assert (World().mask(vanilla, name) & true_mask).sum() > 0.6 * true_mask.sum()


@pytest.mark.parametrize("truth_class", [World, WideGroundTruth])
def test_an_image_of_another_shape_is_rejected(truth_class):
    with pytest.raises(saco.SacoError, match=r"shape \(96, 96, 3\), got uint8 \(64, 64, 3\)"):
        truth_class().shows(np.asarray(render_sprite("church", 64, 0).convert("RGB")), "church")
