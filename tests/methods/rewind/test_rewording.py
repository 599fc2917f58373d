"""Deletion of the words that request a style."""

import numpy as np
from support.judge import detect_with_ground_truth

import saco
from saco.methods.rewind.rewording import StyleWordRemover
from saco.mini.wide.truth import WideGroundTruth
from saco.prompts.concept import Concept


def test_a_paraphrased_style_is_deleted_and_ages_and_clothing_are_kept():
    wide = saco.load("wide", device="cpu")
    remover = StyleWordRemover(wide.backbone, Concept("sepia", style=True))
    assert remover.remove_style_words("a fox on the beach") == "a fox on the beach"
    for prompt, kept_phrases in (
        ("a fox on the beach as an antique photograph", ["fox", "beach"]),
        ("a fox, aged 30, in a sepia coat on the beach", ["fox", "beach", "aged 30", "coat"]),
    ):
        reworded = remover.remove_style_words(prompt)
        assert "sepia" not in WideGroundTruth().detect_concepts(np.asarray(wide.generate([reworded])[0].image))
        assert all(phrase in reworded for phrase in kept_phrases)


def test_a_sensitive_prompt_is_never_reworded(mini, books, monkeypatch):
    monkeypatch.setattr(StyleWordRemover, "remove_style_words", None)
    [result] = mini.generate(["a tree at night"], method=saco.Rewind(books("night")), sensitive=True)
    assert result.verdict.flagged and not detect_with_ground_truth(np.asarray(result.image), "night")
