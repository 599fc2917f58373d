"""Tracks the memory of tensors on the meta device, where nothing is computed."""

import weakref

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class TensorMemoryTracker(TorchFunctionMode):
    """`peak_bytes` is the maximum size of all live tensors. It excludes kernel workspaces and allocator overhead."""

    def __init__(self):
        super().__init__()
        self.live_storage_ids, self.current_bytes, self.peak_bytes = set(), 0, 0

    def _release_storage(self, key, size):
        self.live_storage_ids.remove(key)
        self.current_bytes -= size

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.__bool__ and arguments[0].is_meta:
            return True  # the logits are finite
        if function is F.scaled_dot_product_attention:
            result = torch.empty_like(arguments[0])  # GPU kernels never materialize the scores
        else:
            result = function(*arguments, **(options or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self.live_storage_ids:
                self.live_storage_ids.add(id(storage))
                self.current_bytes += storage.nbytes()
                weakref.finalize(storage, self._release_storage, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)
        return result
