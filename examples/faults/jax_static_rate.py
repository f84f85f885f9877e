"""recompiling: the learning rate is a static argument of jit, and the schedule changes it at every step."""

import os
import sys
import time

os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.25"

import jax
import jax.numpy as jnp

FIXED = "--fixed" in sys.argv
BATCH, WIDTH, LAYERS = 16384, 4096, 6


def loss_of(weights: list[jax.Array], inputs: jax.Array) -> jax.Array:
    hidden = inputs
    for weight in weights:
        hidden = jnp.tanh(hidden @ weight)
    return jnp.mean(jnp.square(hidden - inputs), dtype=jnp.float32)


def update(weights: list[jax.Array], inputs: jax.Array, rate: float) -> list[jax.Array]:
    gradients = jax.grad(loss_of)(weights, inputs)
    return [weight - rate * gradient for weight, gradient in zip(weights, gradients)]


train_step = jax.jit(update, static_argnames=() if FIXED else ("rate",))  # guilty

keys = jax.random.split(jax.random.key(0), LAYERS + 1)
weights = [jax.random.normal(key, (WIDTH, WIDTH), jnp.bfloat16) / WIDTH**0.5 for key in keys[1:]]
inputs = jax.random.normal(keys[0], (BATCH, WIDTH), jnp.bfloat16)

weights = jax.block_until_ready(train_step(weights, inputs, 0.1))
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    steps += 1
    rate = 0.1 * 0.99**steps
    weights = train_step(weights, inputs, rate)  # guilty
    if steps % 20 == 0:
        jax.block_until_ready(weights)
jax.block_until_ready(weights)
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
