"""Denoisers, as plain modules. `masked` and `gaussian` each have a Transformer and a UNet."""
