# docs/data.md explains each key.
_target_: diffusion.data.images
path: null
val_path: null
test_path: null
hub: null
hub_config: null
hub_splits: null
size: null
levels: null
field: null
channels_last: null
flip: false
val_fraction: 0.1
val_limit: 5000
