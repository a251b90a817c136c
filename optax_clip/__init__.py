"""Gradient clipping for JAX that is right at every precision and sharding."""

from optax_clip._backward import clip_backward
from optax_clip._clippers._adagc import adagc
from optax_clip._clippers._agc import adaptive_grad_clip, unitwise_norm
from optax_clip._clippers._guard import skip_bad_steps
from optax_clip._clippers._history import auto_clip, clip_by_rule
from optax_clip._clippers._norm import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_grad_norm,
    global_norm,
)
from optax_clip._clippers._value import clip, clip_by_value
from optax_clip._clippers._zclip import zclip
from optax_clip._config import from_config
from optax_clip._metrics import metrics
from optax_clip._migrate import migrate
from optax_clip._per_example._clipped_grad import ExampleInfo, clipped_grad
from optax_clip._per_example._materialised import (
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
)
from optax_clip._protect import protect
from optax_clip._reporting._paths import report
from optax_clip._reporting._replay import replay
from optax_clip._reporting._report import Report
from optax_clip._reporting._run import Incident, Layer
from optax_clip._state import ClipState, SkipState
from optax_clip._tree._masks import select
from optax_clip._units._axes import describe
from optax_clip._units._models import UnitAxes, unit_axes
from optax_clip._watcher._watch import watch

__version__ = "0.5.0"

__all__ = [
    "ClipState",
    "ExampleInfo",
    "Incident",
    "Layer",
    "Report",
    "SkipState",
    "UnitAxes",
    "adagc",
    "adaptive_grad_clip",
    "auto_clip",
    "clip",
    "clip_backward",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_leaf_norm",
    "clip_by_rule",
    "clip_by_value",
    "clip_grad_norm",
    "clipped_grad",
    "describe",
    "from_config",
    "global_norm",
    "metrics",
    "migrate",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "protect",
    "replay",
    "report",
    "select",
    "skip_bad_steps",
    "unit_axes",
    "unitwise_norm",
    "watch",
    "zclip",
]
