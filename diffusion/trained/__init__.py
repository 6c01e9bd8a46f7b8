"""A trained model outside its run: loaded, changed, scored, sampled and exported."""
