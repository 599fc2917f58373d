"""Generates the seeded weights that the reference outputs were computed with."""

import math
import zlib

import numpy as np
import torch


def _get_mean_and_std(key, shape):
    fan_in = math.prod(shape[1:])
    if key.endswith("scale_mul_1H11"):
        return 3, 1.2
    if key.endswith("ada_gss") or key in ("pos_start", "lvl_embed.weight"):
        return 0, 0.5
    if key == "cfg_uncond":
        return 0, 0.03
    if key == "text_proj_for_sos.ca.mat_q":
        return 0, 1.5
    if key.endswith("bias"):
        return 0, 0.2
    if len(shape) == 1:
        return 1, 0.2
    if key == "word_embed.weight" or key.endswith("ca.mat_q.weight"):
        return 0, 3 / math.sqrt(fan_in)
    return 0, 1 / math.sqrt(fan_in)


def generate_seeded_tensor(salt, key, shape):
    if key.endswith("zero_k_bias"):
        return torch.zeros(shape)
    if key.endswith("lfq.mask"):
        return 2 ** torch.arange(shape[0] - 1, -1, -1)
    raw_values = np.random.PCG64(zlib.crc32(f"{salt}:{key}".encode())).random_raw(math.prod(shape))
    standardized = (2 * ((raw_values >> np.uint64(40)) + 0.5) / 2**24 - 1) * math.sqrt(3)
    mean, std = _get_mean_and_std(key, shape)
    return torch.from_numpy((mean + std * standardized).astype(np.float32)).view(*shape)


def generate_seeded_weights(salt, shapes):
    return {key: generate_seeded_tensor(salt, key, tuple(shape)) for key, shape in shapes.items()}


def get_weight_shapes(network_class, shape):
    with torch.device("meta"):
        return {key: list(value.shape) for key, value in network_class(shape).state_dict().items()}
