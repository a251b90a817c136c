"""Gives every test eight simulated CPU devices, and doctests their imports."""

import functools
import importlib.util
import os

import jax
import jax.experimental
import jax.numpy as jnp
import optax
import pytest

import optax_clip as oc

_PLATFORM_DEPENDENT = jax.lax.platform_dependent
_WAYS_TO_MEASURE = {"global", "agc"}

jax.config.update("jax_num_cpu_devices", 8)
if not hasattr(jax, "enable_x64"):  # JAX 0.7 has it under another name.
    jax.enable_x64 = jax.experimental.enable_x64
if not importlib.util.find_spec("flax"):
    collect_ignore_glob = ["optax_clip/*/_linen.py", "optax_clip/*/_nnx.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--full-compiler",
        action="store_true",
        help="compile with all optimizations, as users do",
    )


def pytest_configure(config):
    # The tests mostly wait for LLVM. This spares its passes, and leaves XLA's alone.
    is_quick = not config.getoption("--full-compiler")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    if is_quick and jax.__version_info__ < (0, 11):
        # The older code generator is a third quicker. Later versions lack it.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(scope="module")
def full_compiler(pytestconfig):
    """For tests of rounding, which LLVM's passes could change."""
    if pytestconfig.getoption("--full-compiler"):
        yield
        return
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module", params=["cpu", "cuda", "tpu"])
def backend(request):
    """Runs the code that is written for each platform, on the one that is here."""
    return request.param


def _backend_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("backend", jax.default_backend())


@functools.lru_cache(maxsize=1)
def _switch_to(backend):
    """Runs only on a change, since it costs all that has been compiled."""

    def pick(*args, default=None, **branches):
        return branches.get(backend, default)(*args)

    is_native = backend == jax.default_backend()
    jax.lax.platform_dependent = _PLATFORM_DEPENDENT if is_native else pick
    jax.clear_caches()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Another platform's branch runs for a clipper of each way to measure."""

    def is_wanted(item):
        if _backend_of(item) == jax.default_backend():
            return True
        if item.path.name != "test_backends.py":
            item.add_marker("other_backend")
        ids = set(item.callspec.id.split("-"))
        return "case" not in item.callspec.params or ids & _WAYS_TO_MEASURE

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True, scope="session")
def _doctest_imports(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, oc=oc, optax=optax)


def pytest_runtest_setup(item):
    # Not in the fixture, which outlives its test and would reach those that follow.
    _switch_to(_backend_of(item))
    if item.get_closest_marker("accelerator") and jax.default_backend() == "cpu":
        pytest.skip("no GPU or TPU")
    if isinstance(item, pytest.DoctestItem) and "import flax" in item.dtest.docstring:
        pytest.importorskip("flax")
