"""The commands. Config objects stop here."""
