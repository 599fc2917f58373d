"""The source code of method plug-ins that several tests write to a file."""

TRAINED_PLUGIN = """
import random
from dataclasses import dataclass
import numpy as np
import torch
import saco

class RandomFlip(saco.Method):
    def __init__(self, rate):
        self.rate = rate

    def edit(self, step, tokens):
        return tokens ^ (torch.rand(tokens.shape) < self.rate)

def read_rate(recipe):
    return recipe.rate

@dataclass(frozen=True)
class Trained(saco.Recipe):
    steps: int = 1
    rate: float = 0.5

    @property
    def doubled_steps(self):
        return 2 * self.steps

    def get_rate(self):
        return self.rate

    def needs(self):
        return saco.Needs(weights=True)

    @torch.no_grad()
    def train(self, model, concept, training, sensitive, out):
        out.write_text(str([random.random(), np.random.rand(), torch.rand(1).item(), {expression}]))

    def build(self, given):
        assert given.weights.read_text()
        return RandomFlip(self.rate)
"""
FAILING_PLUGIN = """import saco
from lookup import look_up

class Failing(saco.Method):
    def edit(self, step, tokens):
        return {in_edit}

class FailingRecipe(saco.Recipe):
    def needs(self):
        return {in_needs}

    def build(self, given):
        return Failing()
"""


def write_failing_plugin(directory, in_edit="tokens", in_needs="saco.Needs()"):
    (directory / "lookup.py").write_text("def look_up(key):\n    return {}[key]\n")
    (directory / "failing.py").write_text(FAILING_PLUGIN.format(in_edit=in_edit, in_needs=in_needs))
