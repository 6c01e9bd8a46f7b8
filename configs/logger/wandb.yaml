_target_: diffusion.training.WandbLogger
mode: ${oc.env:WANDB_MODE,offline}  # offline, online or disabled
project: ${oc.env:WANDB_PROJECT,elbo-diffusion}
entity: null
name: null
group: null
tags: []
