"""The oracle: each clipper's rule in plain float64 NumPy, on lists of whole leaves."""

import numpy as np


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def norm(x, ord=2, axis=None):
    size = np.abs(wide(x))
    peak = size.max(axis, keepdims=True, initial=0)
    if ord == np.inf:
        return peak
    unit = np.where(peak > 0, peak, 1)
    return unit * ((size / unit) ** ord).sum(axis, keepdims=True) ** (1 / ord)


def global_norm(leaves, ord=2):
    return norm(np.concatenate([wide(x).ravel() for x in leaves] + [[]]), ord).item()


def shrink(x, size, limit):
    over = size > limit
    # Applied in two halves, so that neither the factor nor a step to it underflows.
    half = np.sqrt(np.where(over, limit, 1)) / np.sqrt(np.where(over, size, 1))
    return wide(x) * half * half


def clip(leaves, limit):
    return [shrink(x, np.abs(wide(x)), limit) for x in leaves]


def clip_by_value(leaves, lower, upper):
    return [np.clip(wide(x), lower, upper) for x in leaves]


def clip_by_global_norm(leaves, limit, ord=2):
    size = global_norm(leaves, ord)
    return [shrink(x, size, limit) for x in leaves]


def clip_by_leaf_norm(leaves, limit, ord=2, axis=None):
    return [
        shrink(x, norm(x, ord, axis if np.ndim(x) > 1 else None), limit) for x in leaves
    ]


def clip_by_block_rms(leaves, limit):
    return [shrink(x, norm(x) / np.sqrt(max(np.size(x), 1)), limit) for x in leaves]


def paper_axes(x):
    if np.squeeze(x).ndim <= 1:
        return None
    return 0 if np.ndim(x) <= 3 else tuple(range(np.ndim(x) - 1))


def adaptive_grad_clip(leaves, weights, clipping, eps=1e-3, axes=paper_axes):
    return [
        shrink(x, norm(x, 2, axes(x)), clipping * np.maximum(norm(w, 2, axes(x)), eps))
        for x, w in zip(leaves, weights, strict=True)
    ]


def auto_clip_limits(norms, percentile=10, window=10_000):
    return [
        np.percentile(norms[max(0, end - window) : end], percentile)
        for end in range(1, len(norms) + 1)
    ]


def zclip_limits(norms, alpha=0.97, z_thresh=2.5, max_norm=1.0, warmup_steps=25):
    mean, variance = np.mean(norms[:warmup_steps]), np.var(norms[:warmup_steps])
    limits = [max_norm] * warmup_steps
    for n in norms[warmup_steps:]:
        std = np.sqrt(variance)
        z = (n - mean) / (std + 1e-6)
        target = mean + z_thresh**2 * std / z if z > z_thresh else n
        limits.append(min(target, max_norm))
        mean = alpha * mean + (1 - alpha) * target
        variance = alpha * variance + (1 - alpha) * (target - mean) ** 2
    return limits


def adagc_norms(norms, ratio=1.04, decay=0.99, max_norm=1.0, warmup_steps=100):
    """Clipped norms from raw ones, both of shape (steps, leaves)."""
    rows = [
        row * min(1, max_norm / np.hypot.reduce(row)) for row in norms[:warmup_steps]
    ]
    level = norms[:warmup_steps].min(0)
    for row in norms[warmup_steps:]:
        rows.append(np.minimum(row, ratio * level))
        level = decay * level + (1 - decay) * rows[-1]
    return np.array(rows)


def skipped(values, num_stds=6.0, window=128):
    """The plain test against the mean and deviation, for values with one spike."""
    windows = (values[max(end - window, 0) : end] for end in range(len(values)))
    return [
        len(x) >= window / 2 and value > np.mean(x) + num_stds * np.std(x, ddof=1)
        for value, x in zip(values, windows, strict=True)
    ]
