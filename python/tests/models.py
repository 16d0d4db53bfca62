"""Unmodified transformers models with random weights: two layers at real widths on a GPU, and narrow on the CPU."""

import torch
import transformers
from support import DEVICE, HAS_GPU

import gemm_bi.transformers  # noqa: F401

DECODERS = ("llama", "qwen3_moe", "gpt_oss", "gpt2", "llama_lora")
_REAL_WIDTHS = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256},
    "qwen3_moe": {"head_dim": 128},
    "gpt_oss": {"num_local_experts": 8},
}
_NARROW = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99, "pad_token_id": 0}
_NARROW_DECODER = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_NARROW_WIDTHS = {
    "llama": _NARROW_DECODER,
    "qwen3_moe": {**_NARROW_DECODER, "moe_intermediate_size": 32, "num_experts": 6, "num_experts_per_tok": 3},
    "gpt_oss": {**_NARROW_DECODER, "num_local_experts": 6, "sliding_window": 9},
    "bert": {"intermediate_size": 64},
}


def build_model(name, dtype=torch.bfloat16, attention="gemm_bi"):
    kind = name.removesuffix("_lora")
    sizes = _REAL_WIDTHS.get(kind, {}) if HAS_GPU else _NARROW | _NARROW_WIDTHS.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, bos_token_id=None, eos_token_id=None, **sizes)
    factory = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    torch.manual_seed(2)
    with torch.device(DEVICE):
        model = factory.from_config(config, dtype=dtype, attn_implementation=attention)
    for parameter_name, parameter in model.named_parameters():
        # Zero biases would hide where they are added.
        if parameter_name.endswith(("bias", "sinks")):
            torch.nn.init.normal_(parameter, std=1 if parameter_name.endswith("sinks") else 0.02)
    if kind != name:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def generate_tokens(model, *shape):
    return torch.randint(1, model.config.vocab_size, shape, device=DEVICE)


def compute_log_probabilities(model, tokens, attention_mask=None, **options):
    if attention_mask is not None:
        options["position_ids"] = (attention_mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    return model(tokens, attention_mask=attention_mask, **options).logits.float().log_softmax(-1)


def pad_sequences(sequences, side):
    """Returns the tokens and the attention mask."""
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_side=side)
    return tokens, (tokens != 0).long()
