# As in MDLM: packed documents, an end-of-text token at both ends of each window, the last 100,000 documents held out.
defaults:
  - text
  - _self_

hub: Skylion007/openwebtext
hub_splits: {train: "train[:-100000]", val: "train[-100000:]"}
tokenizer: openai-community/gpt2
length: 1024
frame: true
