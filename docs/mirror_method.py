"""An example of a method plug-in: it inverts the bits of each token that matches the book."""

import torch

import saco


class Mirror(saco.Method):
    def __init__(self, book, radius):
        self.book, self.radius = book, radius

    def edit(self, step, tokens):
        if step.scale not in self.book.scales:
            return tokens
        is_flagged = self.book.match(step.scale, tokens.cpu(), self.radius) >= 0
        return tokens ^ torch.from_numpy(is_flagged).to(tokens.device)[..., None]


def build(concept, book, radius=3):
    return Mirror(book, radius)
