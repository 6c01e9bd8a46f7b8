"""From what a network predicts to the ε that it implies."""

from torch import Tensor

PREDICTIONS = ("epsilon", "x0", "v")


def implied_noise(output: Tensor, x_t: Tensor, signal: Tensor, noise: Tensor, prediction: str, clip: bool) -> Tensor:
    """ε_θ, where x_t = signal · x_0 + noise · ε and v = signal · ε - noise · x_0."""
    if prediction == "epsilon":
        epsilon = output
    elif prediction == "v":
        epsilon = signal * output + noise * x_t
    else:
        epsilon = (x_t - signal * output) / noise
    if clip:
        # The values of ε that put x̂_0 at +1 and -1: no division by a signal near 0.
        epsilon = epsilon.clamp((x_t - signal) / noise, (x_t + signal) / noise)
    return epsilon
