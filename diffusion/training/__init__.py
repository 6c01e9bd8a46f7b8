"""The training run behind `diffusion-train`. Only the optimizers and the logger, which configs name, are public."""

from diffusion.training.muon_optimizer import muon
from diffusion.training.optimizer import adamw
from diffusion.training.wandb_logger import WandbLogger

__all__ = ["WandbLogger", "adamw", "muon"]
