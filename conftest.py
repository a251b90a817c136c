"""Gives every test eight simulated CPU devices, and doctests their imports."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_clip as oc

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True, scope="session")
def _doctest_imports(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, oc=oc, optax=optax)


def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and jax.default_backend() == "cpu":
        pytest.skip("no GPU or TPU")
