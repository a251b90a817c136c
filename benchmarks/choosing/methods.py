"""The methods compared. All but the first skip steps that are not finite."""

from collections.abc import Callable

import optax

import optax_clip as oc
from benchmarks.choosing.workloads import Workload

LIMITS = {f"limit {x:g}": x for x in (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100)}
_UNTUNED: dict[str, Callable[[Workload], optax.GradientTransformation]] = {
    "AGC": lambda workload: oc.adaptive_grad_clip(0.01, **workload.agc_options),
    "auto_clip": lambda _: oc.auto_clip(),
    "zclip": lambda _: oc.zclip(),
    "adagc": lambda _: oc.adagc(),
}
BASELINES = ("no clipping", "guard only", *LIMITS, *_UNTUNED, "skip")
CANDIDATES = (
    *_UNTUNED,
    "skip",
    *(f"skip + {name}" for name in (*_UNTUNED, "limit 1")),
)


def make_optimizer(
    method: str, workload: Workload, steps: int
) -> optax.GradientTransformationExtraArgs:
    descent = optax.with_extra_args_support(workload.descent(steps))
    if method == "no clipping":
        return descent
    clipper = method.removeprefix("skip + ")
    if clipper in LIMITS:
        descent = optax.chain(oc.clip_by_global_norm(LIMITS[clipper]), descent)
    elif clipper not in ("guard only", "skip"):
        descent = optax.chain(_UNTUNED[clipper](workload), descent)
    if method.startswith("skip"):
        return oc.skip_bad_steps(descent)
    return oc.skip_bad_steps(descent, num_stds=None)
