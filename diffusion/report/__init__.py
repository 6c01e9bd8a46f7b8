"""Tables and self-contained pages, from the files of runs. Nothing here opens a checkpoint."""
