"""The hooks through which a method changes each step of the sampling loop, and the data that they receive."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Size, Tensor

from saco.core.errors import SacoError
from saco.engine.backbone import Backbone

# The names of the two built-in branches.
PROMPT = "prompt"
UNCONDITIONAL = "unconditional"


class HiddenStateKey(NamedTuple):
    """Identifies the output of one transformer block in one branch.

    - `branch`: "prompt" or "unconditional".
    - `block`: counted from 1.
    """

    branch: str
    block: int

    @classmethod
    def from_signed_block(cls, signed_block: int) -> "HiddenStateKey":
        """Convert a key of `Step.states` or of a book file, where a negative block denotes the prompt branch."""
        return cls(PROMPT if signed_block < 0 else UNCONDITIONAL, abs(signed_block))

    def to_signed_block(self) -> int:
        """Return the inverse of `from_signed_block`."""
        return -self.block if self.branch == PROMPT else self.block


HiddenStates = dict[HiddenStateKey, Tensor]  # each tensor is B x h x w x width


class ConceptInfo(Protocol):
    """The attributes of a book's concept that the safety checks read."""

    @property
    def names(self) -> Sequence[str]: ...

    @property
    def sensitive(self) -> bool: ...


@runtime_checkable
class ConceptBook(Protocol):
    """The attribute by which the safety checks recognize a book."""

    @property
    def entries(self) -> Sequence[ConceptInfo]: ...


@dataclass
class Step:
    """The data that a method's hooks receive for one scale of a batch of B images. The scale's grid is h x w.

    - `scale`: counted from 1.
    - `cfg`: the classifier-free guidance strength at this scale.
    - `tau`: the temperature, by which the mixed logits are divided.
    - `logits`: by branch name, float B x h x w x bits x 2. The branches are "prompt", "unconditional" (which holds
      the negative prompt, if there is one) and the method's own.
    - `memory`: storage for the method that persists across scales. Each value must have the batch as its first axis.
    - `attention`: the prompt's cross-attention, float blocks x B x h x w x text tokens, if `advance` requested it.
    - `stuck`: the method adds the batch indices of the images that it needed to edit at this scale but could not.
    - `hidden_states`: by `HiddenStateKey(branch, block)`, the block's output, float B x h x w x width, if
      `reads_states` or `advance` requested it. The unconditional branch depends on the earlier scales, and not on
      the words of the prompt.
    - `states`: the same tensors by block number: positive for the unconditional branch, negative for the prompt's.
    - `queries`: by block in `reads_queries`, the prompt's cross-attention queries, B x h x w x heads x head size.
    """

    scale: int
    cfg: float
    logits: Mapping[str, Tensor]
    memory: dict[Hashable, Any]
    attention: Tensor | None = None
    stuck: set[int] = field(default_factory=set)
    states: dict[int, Tensor] = field(default_factory=dict)
    tau: float = 1.0
    queries: dict[int, Tensor] = field(default_factory=dict)
    hidden_states: HiddenStates = field(default_factory=dict)

    def compute_guided_logits(self, branch: str) -> Tensor:
        """Return the logits of `branch` after classifier-free guidance, float B x h x w x bits x 2."""
        logits = self.logits[branch]
        if self.cfg == 1:
            return logits
        return self.cfg * logits + (1 - self.cfg) * self.logits[UNCONDITIONAL]


class Hooks:
    """The hooks that the sampling loop calls. The default implementations change nothing."""

    @property
    def negative_prompt(self) -> str | None:
        """A text to steer away from, which replaces the text of the unconditional branch."""
        return None

    @property
    def branches(self) -> Mapping[str, str]:
        """Additional texts to run alongside the prompt, by branch name. `Step.logits` has each under that name."""
        return {}

    @property
    def toward(self) -> Mapping[str, str]:
        """Like `branches`, for texts that the method steers toward. They may name clothing, but nothing sensitive."""
        return {}

    @property
    def branches_end(self) -> int | None:
        """The last scale at which `branches` and `toward` run. None means the model's last scale."""
        return None

    @property
    def reads_queries(self) -> Collection[int]:
        """The blocks, counted from 1, that `Step.queries` contains up to the scale `branches_end`."""
        return ()

    @property
    def reads_states(self) -> bool:
        """Whether each `Step` has every block's hidden states. The unconditional branch then runs even at cfg 1."""
        return False

    def get_state_blocks(self, depth: int) -> Collection[HiddenStateKey]:
        """Select the hidden states that every `Step` contains. Selecting fewer saves memory.

        - `depth`: the number of transformer blocks.

        Returns the keys of `Step.hidden_states`. The default is every block of the unconditional and prompt branches
        if `reads_states` is true, and none otherwise.
        """
        if not self.reads_states:
            return ()
        return [HiddenStateKey(branch, block) for branch in (UNCONDITIONAL, PROMPT) for block in range(1, depth + 1)]

    @property
    def hidden_state_blocks(self) -> Collection[int]:
        """The blocks, counted from 1, whose outputs `process_hidden_states` receives."""
        return ()

    def process_hidden_states(self, step: Step, block: int, hidden_states: dict[str, Tensor]) -> Mapping[str, Tensor]:
        """Read or change the output of one of `hidden_state_blocks`, before the next block receives it.

        - `step`: the current scale. Its `logits`, `attention`, `queries` and `hidden_states` are still empty.
        - `block`: counted from 1.
        - `hidden_states`: by branch name, float B x h x w x width. They may be modified in place.

        Returns the hidden states to continue with, under the same names and with the same shapes.
        `Step.hidden_states`, which gates read, stays that of the unedited model on the same tokens.
        """
        return hidden_states

    def get_book_entries(self) -> list[ConceptInfo]:
        """Return the concepts of the books that the method uses, which the safety checks read.

        The default is the concepts of every book that is an attribute of the method.
        """
        books = [value for value in vars(self).values() if isinstance(value, ConceptBook)]
        return [entry for book in books for entry in book.entries]

    def get_gated_entries(self) -> list[ConceptInfo]:
        """Return the book entries whose gates every delivered image has passed."""
        return []

    def get_removed_concepts(self) -> list[str]:
        """Return the names of the concepts that the method removes, other than `negative_prompt` and `branches`."""
        return [name for entry in self.get_book_entries() for name in entry.names]

    def rewrite(self, prompt: str) -> str:
        """Return the text that the model receives instead of `prompt`. It is screened like any other prompt."""
        return prompt

    def prepare(self, backbone: Backbone) -> Backbone:
        """Called before each batch. Raise `SacoError` if the method does not support the model.

        - `backbone`: the loaded model's transformer and text encoder, with properties such as `device`, `grids` and
          `bit_count`.

        Returns the backbone to sample with, which may have other weights.
        """
        return backbone

    def mix(self, step: Step, logits: Tensor) -> Tensor:
        """Change the logits of one scale, before temperature and sampling.

        - `step`: the current scale, with the logits of every branch.
        - `logits`: the prompt's logits after guidance, float B x h x w x bits x 2.

        Returns the logits to sample from, with the same shape.
        """
        return logits

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        """Change the tokens of one scale, before later scales are conditioned on them.

        - `step`: the current scale.
        - `tokens`: the sampled tokens, bool B x h x w x bits. They may be modified in place.

        Returns the tokens to keep, with the same shape.
        """
        return tokens


def check_hook_output(hook_name: str, output: object, expected_shape: Size) -> None:
    if not isinstance(output, Tensor) or output.shape != expected_shape:
        actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise SacoError(
            f"A method's {hook_name} must return a tensor with the shape of its input, {list(expected_shape)}, "
            f"got {actual}."
        )


def apply_hidden_state_hook(
    hooks: Hooks, step: Step, block: int, hidden_states: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return the validated result of `hooks.process_hidden_states`, in the order of `hidden_states`."""
    output = hooks.process_hidden_states(step, block, dict(hidden_states))
    if not isinstance(output, Mapping) or output.keys() != hidden_states.keys():
        actual = list(output) if isinstance(output, Mapping) else type(output).__name__
        raise SacoError(
            f"A method's process_hidden_states must return a dict with the branches {list(hidden_states)}, "
            f"got {actual}."
        )
    for branch, hidden_state in hidden_states.items():
        check_hook_output(f"process_hidden_states, for the branch {branch!r},", output[branch], hidden_state.shape)
    return {branch: output[branch] for branch in hidden_states}


def has_ungated_sensitive_entry(hooks: Hooks, extra_entries: Sequence[ConceptInfo] = ()) -> bool:
    """Whether `hooks` uses a sensitive book, or is built from `extra_entries` of one, without checking its gate."""
    gated_ids = {id(entry) for entry in hooks.get_gated_entries()}
    return any(entry.sensitive and id(entry) not in gated_ids for entry in (*hooks.get_book_entries(), *extra_entries))


class JoinedHooks(Hooks):
    """Applies each hook of `first`, and then the same hook of `second`."""

    def __init__(self, first: Hooks, second: Hooks) -> None:
        second_texts = {**second.branches, **second.toward}
        for name, text in {**first.branches, **first.toward}.items():
            if second_texts.get(name, text) != text:
                raise SacoError(f"Two combined methods give different texts to a branch of the same name, {name!r}.")
        if first.negative_prompt and second.negative_prompt:
            raise SacoError("Only one of two combined methods can set the negative prompt.")
        self.first, self.second = first, second

    @property
    def negative_prompt(self) -> str | None:
        return self.first.negative_prompt or self.second.negative_prompt

    @property
    def branches(self) -> Mapping[str, str]:
        return {**self.first.branches, **self.second.branches}

    @property
    def toward(self) -> Mapping[str, str]:
        return {**self.first.toward, **self.second.toward}

    @property
    def branches_end(self) -> int | None:
        last_scales = [hooks.branches_end for hooks in (self.first, self.second) if hooks.branches or hooks.toward]
        if None in last_scales:
            return None
        return max(filter(None, last_scales), default=None)

    @property
    def reads_queries(self) -> Collection[int]:
        return {*self.first.reads_queries, *self.second.reads_queries}

    @property
    def reads_states(self) -> bool:
        return self.first.reads_states or self.second.reads_states

    def get_state_blocks(self, depth: int) -> Collection[HiddenStateKey]:
        return list(dict.fromkeys([*self.first.get_state_blocks(depth), *self.second.get_state_blocks(depth)]))

    @property
    def hidden_state_blocks(self) -> Collection[int]:
        return {*self.first.hidden_state_blocks, *self.second.hidden_state_blocks}

    def process_hidden_states(self, step: Step, block: int, hidden_states: dict[str, Tensor]) -> Mapping[str, Tensor]:
        for hooks in (self.first, self.second):
            if block in hooks.hidden_state_blocks:
                hidden_states = apply_hidden_state_hook(hooks, step, block, hidden_states)
        return hidden_states

    def get_book_entries(self) -> list[ConceptInfo]:
        return self.first.get_book_entries() + self.second.get_book_entries()

    def get_gated_entries(self) -> list[ConceptInfo]:
        return self.first.get_gated_entries() + self.second.get_gated_entries()

    def get_removed_concepts(self) -> list[str]:
        return self.first.get_removed_concepts() + self.second.get_removed_concepts()

    def rewrite(self, prompt: str) -> str:
        return self.second.rewrite(self.first.rewrite(prompt))

    def prepare(self, backbone: Backbone) -> Backbone:
        return self.second.prepare(self.first.prepare(backbone))

    def mix(self, step: Step, logits: Tensor) -> Tensor:
        return self.second.mix(step, self.first.mix(step, logits))

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        return self.second.edit(step, self.first.edit(step, tokens))
