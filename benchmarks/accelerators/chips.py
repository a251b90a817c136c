"""Devices that XLA's real GPU and TPU compilers accept, though they are not there."""

import importlib.util
import os
import socket
from pathlib import Path
from typing import Any

from jax.experimental import topologies

# The TPU compiler's estimate leaves out the operands that it prefetches, and a few
# scalar operations change which those are. Without prefetching, every read counts.
COMPILER_OPTIONS = {
    "H100": {},
    "v5e": {},
    "v5e-no-prefetch": {"xla_msa_enable": "false"},
}
CHIPS = tuple(COMPILER_OPTIONS)

_H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  l2_cache_size: 52428800
  memory_bandwidth: 3350000000000
  device_memory_size: 80000000000
}
"""


def configure() -> None:
    """Sets what the compilers read when they load. Call it before JAX computes."""
    # libtpu would ask a cloud's metadata server where it is running.
    is_offline = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not (is_offline and os.environ.get("TPU_SKIP_MDS_QUERY")):
        raise SystemExit(
            "The TPU compiler must not reach a network. Run `make accelerators`, "
            "which starts this under `unshare -rn` with libtpu's settings."
        )
    toolkit = importlib.util.find_spec("nvidia")
    if toolkit is None or not toolkit.submodule_search_locations:
        raise SystemExit("The compilers are not installed. Run `make accelerators`.")
    cuda = Path(next(iter(toolkit.submodule_search_locations)), "cu13")
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} "
        f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={cuda} "
        # Machine code is never run, and polishing it changes no kernel's traffic.
        "--xla_gpu_disable_gpuasm_optimizations=true"
    )


def installed() -> list[str]:
    """The chips whose compilers are here."""
    return [*CHIPS] if importlib.util.find_spec("libtpu") else ["H100"]


def devices(chip: str) -> list[Any]:
    """Four chips of one kind, for which programs compile but do not run."""
    if chip not in installed():
        raise SystemExit(f'{chip} needs libtpu. Give make COMPILERS="gpu tpu".')
    if chip != "H100":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x4", target_config=_H100
    ).devices
