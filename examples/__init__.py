"""Programs that use optax_clip. They need the `examples` extra."""
