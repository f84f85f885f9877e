"""A jitted step that is far too small for a GPU."""

import time

import jax
import jax.numpy as jnp

step, matrix = jax.jit(lambda matrix: jnp.tanh(matrix @ matrix) / 9), jnp.ones((64, 64))
step(matrix).block_until_ready()
end = time.time() + 4
while time.time() < end:
    matrix = step(matrix)
