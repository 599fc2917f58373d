"""CLIP with OpenAI's weights, against open_clip."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import open_clip
import pytest
import torch
from PIL import Image
from support.portrait import load_portrait
from support.tiny_clip import load_tiny_clip

from saco import SacoError
from saco.mini.scenes import arrange_scene
from saco.scorers.clip import Clip, compute_patch_similarity

CLIP_MODELS = ["ViT-B-32-quickgelu"]
if "SACO_TEST_LARGE" in os.environ:
    CLIP_MODELS.append("ViT-L-14-quickgelu")


@pytest.fixture(scope="module")
def portrait():
    return load_portrait()


def test_msr_is_one_for_identical_images_and_lower_for_different_ones(clip):
    images = [arrange_scene(random.Random(0), [name]).render_image() for name in ("church", "car")]
    embeddings, patches = clip.extract_image_features(images)
    assert patches.shape == (2, 49, 768)
    assert compute_patch_similarity(patches[0], patches[0]) == pytest.approx(1)
    assert compute_patch_similarity(*patches) < 0.9
    church_cosine, car_cosine = (clip.compute_cosine(embedding, "an image of a church") for embedding in embeddings)
    assert church_cosine > 0.25 > car_cosine


@pytest.mark.parametrize("name", CLIP_MODELS)
@torch.no_grad()
def test_embeddings_match_open_clip(name, clip, portrait):
    if name != CLIP_MODELS[0]:
        clip = Clip(name, "openai", torch.device("cpu"), torch.float32)
    network, preprocess = open_clip.create_model_from_pretrained(name, "openai")
    expected = network.eval().encode_image(preprocess(Image.fromarray(portrait))[None])
    assert (clip.embed_images([portrait]) - expected).abs().max() < 1e-3
    assert (clip.extract_image_features([portrait])[0] - expected).abs().max() < 1e-3
    text_embedding = network.encode_text(open_clip.tokenize(["an image of a church"]), normalize=True)[0]
    assert (clip.embed_text("an image of a church") - text_embedding).abs().max() < 1e-5


def test_openai_weights_with_the_wrong_activation_are_rejected():
    with pytest.raises(SacoError, match="quickgelu"):
        Clip("ViT-B-32", "openai", torch.device("cpu"), torch.float32)


def test_concurrent_threads_get_identical_features(portrait):
    clip = load_tiny_clip()
    with ThreadPoolExecutor(2) as pool:
        embedding_futures = [pool.submit(clip.embed_images, [portrait]) for _ in range(2)]
        features_future = pool.submit(clip.extract_image_features, [portrait])
    assert torch.equal(*(future.result() for future in embedding_futures))
    _, patches = features_future.result()
    assert torch.equal(patches, clip.extract_image_features([portrait])[1])
