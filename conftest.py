"""Gives every test, doctests included, eight simulated CPU devices."""

import jax

jax.config.update("jax_num_cpu_devices", 8)
