"""A small Wan pipeline in which a mistake shows: random norms and biases, and a head whose three axes differ."""

import diffusers
import tokenizers
import torch
import transformers

CHANNELS, TEXT_WIDTH = 4, 20
_SHAPE = {"num_attention_heads": 4, "attention_head_dim": 10, "num_layers": 4, "ffn_dim": 56, "freq_dim": 14}
_SHAPE |= {"in_channels": CHANNELS, "out_channels": CHANNELS, "text_dim": TEXT_WIDTH}
_WORDS = "<pad> </s> <unk> a red green blue square disc moves left right up down"


def _tokenizer():
    vocabulary = {word: number for number, word in enumerate(_WORDS.split())}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def save_tiny_pipeline(folder, dtype=torch.float32, seed=0, **edits):
    torch.manual_seed(seed)
    transformer = diffusers.WanTransformer3DModel(**_SHAPE | edits)
    for name, tensor in transformer.state_dict().items():
        tensor.normal_(float("norm" in name and name.endswith("weight")), 0.12)
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [0.5, 1.5, 2.0, 0.8]}
    text = transformers.UMT5Config(vocab_size=16, d_model=TEXT_WIDTH, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(base_dim=4, z_dim=CHANNELS, num_res_blocks=1, **statistics),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=torch.nn.Module.to(transformer, dtype),
    ).save_pretrained(folder)
    return folder
