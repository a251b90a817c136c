"""Gradient clipping for JAX that is right at every precision and sharding."""

from optax_clip._functions import clip_grad_norm, global_norm, unitwise_norm
from optax_clip._masks import select
from optax_clip._metrics import metrics
from optax_clip._norm_clippers import (
    adaptive_grad_clip,
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
)
from optax_clip._per_example import (
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from optax_clip._value_clippers import clip, clip_by_value

__all__ = [
    "adaptive_grad_clip",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_value",
    "clip_grad_norm",
    "global_norm",
    "metrics",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "select",
    "unitwise_norm",
]
