"""What the learning examples share: patches of photographs, a training loop and a picture."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from skimage import color, data, img_as_float
from tqdm import trange

TRAINING = ("astronaut", "coffee", "coins", "rocket")
HELD_OUT = ("camera", "chelsea")


def parse(description: str, steps: int, output: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="of training")
    parser.add_argument("--output", type=Path, default=Path(output))
    return parser.parse_args()


def patches(names: tuple[str, ...], count: int, side: int) -> np.ndarray:
    """Grey squares from the middle of scikit-image's photographs, at half their resolution."""
    random, found = np.random.default_rng(0), []
    for index in range(count):
        image = img_as_float(getattr(data, names[index % len(names)])())
        image = color.rgb2gray(image) if image.ndim == 3 else image
        room = np.array(image.shape) - 2 * side
        row, column = random.integers(room // 5, 4 * room // 5)
        square = image[row : row + 2 * side, column : column + 2 * side]
        found.append(square.reshape(side, 2, side, 2).mean((1, 3)))
    return np.array(found)


def noisy(clean: Any, std: float) -> Array:
    return clean + std * np.random.default_rng(1).normal(size=np.shape(clean))


def psnr(images: Array, truths: np.ndarray) -> Array:
    """The mean peak signal-to-noise ratio of a batch, in decibels."""
    return jnp.mean(-10 * jnp.log10(jnp.mean((images - truths) ** 2, (-2, -1))))


def train(loss: Callable[[Any], Array], model: Any, rate: float, steps: int) -> tuple[Any, list]:
    """Adam on the arrays of `model`. Returns the result, and the loss before each step."""
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps), b1=0.7, b2=0.95)

    @eqx.filter_jit
    def step(model: Any, state: optax.OptState) -> tuple[Any, optax.OptState, Array]:
        value, gradient = eqx.filter_value_and_grad(loss)(model)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, updates), state, value

    state, history = optimiser.init(eqx.filter(model, eqx.is_inexact_array)), []
    for _ in trange(steps, desc="training"):
        model, state, value = step(model, state)
        history.append(float(value))
    return model, history


def picture(path: Path, images: dict[str, Any], history: list, measure: str) -> None:
    """The training curve beside some images."""
    figure, (curve, *axes) = plt.subplots(
        1, len(images) + 1, figsize=(3.3 * len(images) + 3.5, 3.5), layout="constrained"
    )
    curve.plot(history)
    curve.set(xlabel="step", ylabel=measure)
    for axis, (title, image) in zip(axes, images.items(), strict=True):
        axis.imshow(image, cmap="gray", vmin=0, vmax=1)
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)
    print(f"Wrote {path}")
