"""Background prompts: the ordinary prompt distribution of a model, from which calibration samples."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, product
from pathlib import Path

from saco.core.errors import SacoError

PROMPTS_FILE = "prompts.json"
MIN_TRAFFIC_PROMPTS = 30
TEST_TRAFFIC_FRACTION = 0.6
MIN_CAPTIONS_PER_SPLIT = 500  # shorter traffic is repeated
GENERIC_CONTEXT_COUNT = 500
OBJECT_NAMES = (
    "dog, cat, horse, sheep, bird, fish, giraffe, bear, tree, flower, cactus, house, bridge, tower, lighthouse, barn, "
    "car, bus, train, bicycle, boat, plane, kite, balloon, ball, guitar, piano, trumpet, chair, bench, lamp, clock, "
    "vase, book, laptop, cake, pizza, bowl of fruit, cup of coffee, statue, woman, man, farmer, cook, runner, swimmer"
).split(", ")
SCENE_SETTINGS = (
    "in a park, on a beach, in the snow, at night, in a street, at sunset, in a kitchen, in a field, by a lake, "
    "in a forest, in a living room, under a blue sky"
).split(", ")
_OPENINGS = ("an image of a", "a photo of a", "a painting of a", "a close-up of a")


@dataclass(frozen=True)
class BackgroundPrompts:
    captions: list[str]  # in random order
    contexts: list[str]  # caption templates, with {} in place of an object's name
    traffic: frozenset[str] = frozenset()  # the captions that a user supplied; a book stores none of their words

    @classmethod
    def load_for_model(cls, model_directory: Path) -> "BackgroundPrompts":
        """Return the prompts of `PROMPTS_FILE` in `model_directory`, or the generic ones if it does not exist."""
        path = model_directory / PROMPTS_FILE
        return cls.read_file(path) if path.exists() else cls.build_generic()

    @classmethod
    def build_generic(cls) -> "BackgroundPrompts":
        rng = random.Random("everyday")
        captions = [" ".join(words) for words in product(_OPENINGS, OBJECT_NAMES, SCENE_SETTINGS)]
        rng.shuffle(captions)
        # The repetitions weight the choice: the object alone is as likely as the object next to another.
        subjects = ["{}"] * len(OBJECT_NAMES) + ["small {}"] * 12
        subjects += [f"{{}} next to a {object_name}" for object_name in OBJECT_NAMES]
        contexts = [
            f"{rng.choice(_OPENINGS)} {rng.choice(subjects)} {rng.choice(SCENE_SETTINGS)}"
            for _ in range(GENERIC_CONTEXT_COUNT)
        ]
        return cls(captions, contexts)

    def with_traffic(self, traffic: Sequence[str]) -> "BackgroundPrompts":
        """Return a copy whose captions come from the user's prompts `traffic`.

        Calibration assigns captions to the train, validation and test splits in rotation. The train split alternates
        between `traffic` and the existing captions. The other two splits contain only `traffic`, of which the test
        split gets three fifths.
        """
        prompts = list(dict.fromkeys(traffic))
        if len(prompts) < MIN_TRAFFIC_PROMPTS:
            raise SacoError(
                f"Calibration needs at least {MIN_TRAFFIC_PROMPTS} different prompts as traffic, not {len(prompts)}."
            )
        random.Random("traffic").shuffle(prompts)
        train = chain.from_iterable(zip(cycle(prompts[::5]), cycle(self.captions)))
        validation = cycle(prompts[1::5])
        test_prompts = [prompt for index, prompt in enumerate(prompts) if index % 5 > 1]
        test = cycle(test_prompts)
        split_size = max(len(test_prompts), MIN_CAPTIONS_PER_SPLIT)
        triples = islice(zip(train, validation, test, strict=False), split_size)
        return BackgroundPrompts(list(chain.from_iterable(triples)), self.contexts, frozenset(prompts))

    @classmethod
    def read_file(cls, path: Path) -> "BackgroundPrompts":
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise SacoError(f"{path} is not valid JSON: {error}.") from None
        for key in ("captions", "contexts"):
            texts = document.get(key) if isinstance(document, dict) else None
            if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
                raise SacoError(f"{path} needs {key!r}, a non-empty list of strings.")
        for index, context in enumerate(document["contexts"]):
            if "{}" not in context:
                raise SacoError(f"In {path}, contexts[{index}] needs {{}} in place of an object's name.")
        return cls(document["captions"], document["contexts"])
