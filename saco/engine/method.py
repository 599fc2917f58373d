"""The base class of methods: the sampling hooks, plus control over a batch to pause, restart or withhold images."""

from collections.abc import Collection, Mapping
from numbers import Integral

from saco.core.errors import SacoError
from saco.engine.generation import Generation
from saco.engine.hooks import PROMPT, Hooks, JoinedHooks
from saco.engine.loop import Drawing


class Method(Hooks):
    """The base class of concept removal methods. Subclass it and override the hooks that you need.

    `a + b` applies both methods. `Method()` itself is vanilla: it leaves the model unchanged.
    """

    def supervise(self, drawing: Drawing) -> list[Generation] | None:
        """Control the sampling of a batch, for example to restart or withhold some of its images.

        - `drawing`: the batch, before its first scale is sampled.

        Returns one result per prompt, in order; a result without tokens is withheld. If it returns None, the engine
        samples the remaining scales.
        """
        return None

    @property
    def supervises(self) -> bool:
        """Whether the method overrides `supervise`."""
        return type(self).supervise is not Method.supervise

    def __add__(self, other: "Method") -> "Method":
        return CombinedMethod(self, other)


class CombinedMethod(JoinedHooks, Method):
    """The result of `first + second`. At most one of them may override `supervise`."""

    def __init__(self, first: Method, second: Method) -> None:
        super().__init__(validate_method(first), validate_method(second))
        self._supervisors = [method for method in (first, second) if method.supervises]
        if len(self._supervisors) > 1:
            raise SacoError(
                f"Only one of two combined methods can supervise, but both {type(first).__name__} and "
                f"{type(second).__name__} do. To remove two concepts with one method, merge their books."
            )

    def supervise(self, drawing: Drawing) -> list[Generation] | None:
        return self._supervisors[0].supervise(drawing) if self._supervisors else None

    @property
    def supervises(self) -> bool:
        return bool(self._supervisors)


def validate_method(method: object) -> Method:
    """Return `method` if it is a `Method` whose texts have the types that the sampling loop needs."""
    if not isinstance(method, Method):
        actual = f"the class {method.__name__}" if isinstance(method, type) else f"a {type(method).__name__}"
        raise SacoError(f"method must be an instance of a subclass of saco.Method, not {actual}.")
    class_name = type(method).__name__
    for hook_name, texts in (("branches", method.branches), ("toward", method.toward)):
        if not isinstance(texts, Mapping) or not all(isinstance(text, str) for text in texts.values()):
            raise SacoError(f"{class_name}.{hook_name} must be a dict from each branch's name to its text.")
        if PROMPT in texts:
            raise SacoError(f"{class_name}.{hook_name} cannot have a branch named {PROMPT!r}: the name is reserved.")
    if not isinstance(method.negative_prompt, str | None):
        raise SacoError(
            f"{class_name}.negative_prompt must be text or None, not {type(method.negative_prompt).__name__}."
        )
    blocks = method.hidden_state_blocks
    if not isinstance(blocks, Collection) or not all(isinstance(block, Integral) for block in blocks):
        raise SacoError(f"{class_name}.hidden_state_blocks must be a tuple of block numbers, got {blocks!r}.")
    overrides_hook = type(method).process_hidden_states is not Hooks.process_hidden_states
    if overrides_hook and not len(blocks) and not isinstance(method, CombinedMethod):
        raise SacoError(f"{class_name} overrides process_hidden_states, but its hidden_state_blocks is empty.")
    return method


def run_method(method: Method, drawing: Drawing) -> list[Generation]:
    """Sample a batch that has not started, under `method.supervise`. Return one result per prompt."""
    prompt_count = len(drawing.requests)
    results = method.supervise(drawing)
    if results is None:
        return drawing.finish().generations()
    if len(results) != prompt_count:
        raise SacoError(
            f"{type(method).__name__}.supervise must return one result per prompt: {prompt_count}, not {len(results)}."
        )
    return results
