"""Tiny random models of other libraries, saved to folders as users save theirs."""

import torch

from tests.support import randomised

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "mat", "##s", "."]


def save_ddpm(folder, unet=None, **scheduler):
    import diffusers

    torch.manual_seed(0)
    options = {"sample_size": 4, "in_channels": 1, "out_channels": 1, "block_out_channels": (8,), "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "layers_per_block": 1}
    network = diffusers.UNet2DModel(**options | blocks | (unet or {})).eval()
    scheduler = diffusers.DDPMScheduler(**{"num_train_timesteps": 10, "beta_start": 0.01, "beta_end": 0.9} | scheduler)
    diffusers.DDPMPipeline(network, scheduler).save_pretrained(folder)
    return network, scheduler


def word_tokenizer():
    import tokenizers
    import transformers

    vocabulary = {token: number for number, token in enumerate(SPECIAL + WORDS)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    inner.normalizer, inner.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.WordPiece()
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    roles = dict(zip(("pad", "unk", "bos", "sep", "mask"), SPECIAL, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **{f"{k}_token": v for k, v in roles.items()})


def save_language_model(folder, kind="BertForMaskedLM"):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, kind)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 18}
    network = randomised(model(model.config_class(vocab_size=16, intermediate_size=16, **sizes)), 0.3).eval()
    network.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return network
