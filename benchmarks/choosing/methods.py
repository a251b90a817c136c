"""The methods compared. Each skips the steps that are not finite."""

from collections.abc import Callable

import optax

import optax_clip as oc
from benchmarks.choosing.workloads import Workload

REFERENCE = "limit 1"
_SKIPS_OUTLIERS = "limit 1, outliers skipped"
METHODS: dict[str, Callable[[Workload], optax.GradientTransformation]] = {
    REFERENCE: lambda _: oc.clip_by_global_norm(1.0),
    _SKIPS_OUTLIERS: lambda _: oc.clip_by_global_norm(1.0),
    "zclip": lambda _: oc.zclip(),
    "auto_clip": lambda _: oc.auto_clip(),
    "adagc": lambda _: oc.adagc(),
    "AGC": lambda workload: oc.adaptive_grad_clip(0.01, **workload.agc_options),
    "limit 0.1": lambda _: oc.clip_by_global_norm(0.1),
    "limit 0.3": lambda _: oc.clip_by_global_norm(0.3),
    "limit 3": lambda _: oc.clip_by_global_norm(3.0),
    "limit 10": lambda _: oc.clip_by_global_norm(10.0),
    "no limit": lambda _: optax.identity(),
}


def make_optimizer(
    method: str, workload: Workload, steps: int
) -> optax.GradientTransformationExtraArgs:
    optimizer = optax.chain(METHODS[method](workload), workload.descent(steps))
    if method == _SKIPS_OUTLIERS:
        return oc.skip_bad_steps(optimizer)
    return oc.skip_bad_steps(optimizer, num_stds=None)
