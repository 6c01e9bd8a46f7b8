# The usual 90M/5M/5M characters, in windows of 256.
defaults:
  - text
  - _self_

hub: afmck/text8
hub_splits: {train: train, val: validation, test: test}
tokenizer: chars
length: 256
