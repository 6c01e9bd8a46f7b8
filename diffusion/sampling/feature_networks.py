"""Networks that turn pictures into the features on which their quality is measured."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion.core.errors import UserError, import_extra
from diffusion.runs.hub_files import model_json
from diffusion.support.libraries import loading, quiet_library

# From (n, 1 or 3, height, width) in [0, 1] to (n, features).
Features = Callable[[Tensor], Tensor]

_MOST_PIXELS = 32  # on a side, since FID takes the square root of a matrix with a row for each feature


def _pixels(pictures: Tensor) -> Tensor:
    height, width = (min(size, _MOST_PIXELS) for size in pictures.shape[2:])
    return F.adaptive_avg_pool2d(pictures, (height, width)).flatten(1)


def _inception(device: torch.device) -> Features:
    """The network of the original FID, which resizes the pictures itself."""
    library = import_extra("torch_fidelity", "inception", "The quality network inception")
    with loading("Inception's weights, which torch-fidelity downloads from GitHub"):
        network = library.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device).eval()
    return lambda pictures: network((pictures.expand(-1, 3, -1, -1) * 255).round().to(torch.uint8))[0]


def _from_hub(name: str, device: torch.device) -> Features:
    """The whole picture at the network's size, with no crop. Its features are the pooled output."""
    library, purpose = quiet_library("transformers", name), f"the quality network {name}"
    with loading(purpose):
        network = library.AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
    if network.main_input_name != "pixel_values" or not (found := model_json(name, "preprocessor_config.json")):
        raise UserError(f"{name} is not a model of images with a preprocessor_config.json. Try facebook/dinov2-small.")
    options, network = found[0], network.to(device).eval()
    size = options.get("crop_size") or options.get("size") or 224
    size = max(filter(None, size.values())) if isinstance(size, dict) else size
    mean, std = (
        torch.tensor(options.get(key, 0.5), device=device).view(-1, 1, 1) for key in ("image_mean", "image_std")
    )
    if hasattr(getattr(network, "pooler", None), "dense"):  # a classifier's checkpoint leaves that layer random
        network.pooler = None

    def features(pictures: Tensor) -> Tensor:
        resized = F.interpolate(pictures.expand(-1, 3, -1, -1), (size, size), mode="bicubic", antialias=True)
        output = network(pixel_values=(resized.clamp(0, 1) - mean) / std)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    return features


def feature_network(name: str, device: torch.device) -> Features:
    if name == "pixels":
        return _pixels
    with torch.random.fork_rng(devices=[]):
        return _inception(device) if name == "inception" else _from_hub(name, device)
