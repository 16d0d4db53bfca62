"""Whole transformers models under `enable`, with `attn_implementation="gemm_bi"`."""

import copy
import functools
import re
import warnings

import flash_double
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HAS_GPU, have_equal_bits, list_kernel_names, randn, requires_gpu

import gemm_bi.torch as bi

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

from models import DECODERS, build_model, compute_log_probabilities, generate_tokens, pad_sequences  # noqa: E402

from gemm_bi.transformers import _fused  # noqa: E402
from gemm_bi.transformers._attention import compute_attention  # noqa: E402

# On a GPU, a sequence spans several key tiles and gpt-oss's window.
LENGTH = 300 if HAS_GPU else 24
# 16-bit models take the flash kernel, and f32 models the GEMM and softmax.
CASES = [(name, torch.bfloat16) for name in DECODERS] + [("gpt2", torch.float32), ("gpt_oss", torch.float32)]
_DECODER = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
# A sliding window, soft-capping, chunks, a bidirectional window, a position bias, and cross-attention.
OTHER_ARCHITECTURES = {
    "mistral": {**_DECODER, "sliding_window": 5},
    "gemma2": {**_DECODER, "sliding_window": 5},
    "llama4_text": {**_DECODER, "attention_chunk_size": 6, "intermediate_size_mlp": 64, "moe_layers": []},
    "modernbert": {"intermediate_size": 64, "local_attention": 8},
    "t5": {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2},
    "bart": {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_layers": 2, "decoder_attention_heads": 4},
}
decoders = pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
all_models = pytest.mark.parametrize(
    ("name", "dtype"), [*CASES, ("bert", torch.bfloat16), ("bert", torch.float32)], ids=str
)


@pytest.fixture(autouse=True)
def enable_overrides(prepare_torch, monkeypatch):
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not HAS_GPU:
            library.impl("_flash_attention_forward", flash_double.run_forward, "CPU")
            library.impl("_flash_attention_backward", flash_double.run_backward, "CPU")
            monkeypatch.setattr(_fused, "is_supported", lambda query, value: query.dtype == torch.bfloat16)
            monkeypatch.setattr(_fused, "_has_one_key_tile_length", lambda device: True)
        bi.enable(strict=True)
        yield
    torch.cuda.empty_cache()


def count_differing_tokens(actual, expected):
    assert actual.shape == expected.shape and expected.isfinite().all()
    return (actual != expected).any(-1).sum().item()


def assert_equal_bits(actual, expected):
    differing_count = count_differing_tokens(actual, expected)
    assert differing_count == 0


@all_models
@torch.no_grad()
def test_batch_position_and_padding_change_no_bit(name, dtype):
    model = build_model(name, dtype)
    sequence = generate_tokens(model, LENGTH // 2)
    expected = compute_log_probabilities(model, sequence[None])[0]
    for batch_size, position in [(2, 1), (7, 3), (64 if HAS_GPU else 9, -1)]:
        tokens = generate_tokens(model, batch_size, len(sequence))
        tokens[position] = sequence
        assert_equal_bits(compute_log_probabilities(model, tokens)[position], expected)
        for side in ("left", "right"):
            sequences = [generate_tokens(model, len(sequence) + 5 - index % 12) for index in range(batch_size)]
            sequences[position] = sequence
            tokens, mask = pad_sequences(sequences, side)
            assert_equal_bits(compute_log_probabilities(model, tokens, mask)[position, mask[position].bool()], expected)


@decoders
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@torch.no_grad()
def test_decode_has_the_bits_of_a_full_forward(name, dtype, cache_kind):
    model = build_model(name, dtype)
    sequences = [generate_tokens(model, LENGTH - padding) for padding in (5, 0, 9)]
    expected = compute_log_probabilities(model, sequences[0][None])[0]
    for rows in (sequences[:1], sequences):
        tokens, mask = pad_sequences(rows, "left")
        options = {"config": model.config} | ({"max_cache_len": LENGTH + 7} if cache_kind == "static" else {})
        cache = getattr(transformers, f"{cache_kind.title()}Cache")(**options)
        # A prefill, single tokens, a second prefill, and single tokens again.
        ends = [end + tokens.shape[1] for end in (-LENGTH // 2, 1 - LENGTH // 2, 2 - LENGTH // 2, -3, -2, -1, 0)]
        steps = [
            compute_log_probabilities(model, tokens[:, start:end], mask[:, :end], past_key_values=cache)[0]
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        assert_equal_bits(torch.cat(steps)[mask[0].bool()], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_later_tokens_change_no_bit_in_fixed_point(dtype):
    model = build_model("llama", dtype)
    tokens = generate_tokens(model, 2, LENGTH)
    with bi.enabled(math="fixed", strict=True):
        assert_equal_bits(
            compute_log_probabilities(model, tokens[:, :3]), compute_log_probabilities(model, tokens)[:, :3]
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_decode_after_a_right_padded_prompt(dtype):
    model = build_model("llama", dtype)
    sequence, cache = generate_tokens(model, LENGTH), transformers.DynamicCache()
    tokens, mask = pad_sequences([sequence[:-4], generate_tokens(model, LENGTH + 1)], "right")
    compute_log_probabilities(model, tokens, mask, past_key_values=cache)
    steps = []
    for new_tokens in sequence[-4:].expand(2, -1).split([3, 1], 1):
        mask = torch.cat([mask, torch.ones_like(new_tokens)], 1)
        steps.append(compute_log_probabilities(model, new_tokens, mask, past_key_values=cache)[0])
    assert_equal_bits(torch.cat(steps), compute_log_probabilities(model, sequence[None])[0, -4:])


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.no_grad()
def test_packed_sequences_have_the_bits_of_separate_ones(name):
    model, lengths = build_model(name), (7, LENGTH, 1, 12)
    tokens, positions = (
        generate_tokens(model, 1, sum(lengths)),
        torch.cat([torch.arange(n, device=DEVICE) for n in lengths]),
    )
    expected = torch.cat([compute_log_probabilities(model, part) for part in tokens.split(lengths, 1)], 1)
    assert_equal_bits(compute_log_probabilities(model, tokens, position_ids=positions[None], use_cache=False), expected)


@decoders
@pytest.mark.parametrize("cache_kind", ["dynamic", "static"])
@torch.no_grad()
def test_generate(name, dtype, cache_kind):
    model = build_model(name, dtype)
    prompts = [generate_tokens(model, LENGTH // 2 - padding) for padding in (0, 5, 2)]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"pad_token_id": 0, "cache_implementation": cache_kind, "disable_compile": True}
    tokens, mask = pad_sequences(prompts, "left")
    batched = model.generate(input_ids=tokens, attention_mask=mask, **options)
    alone = model.generate(input_ids=prompts[1][None], attention_mask=mask[1:2, 5:], **options)
    assert_equal_bits(torch.stack(batched.logits)[:, 1], torch.stack(alone.logits)[:, 0])
    assert_equal_bits(torch.stack(alone.logits)[:, 0], model(alone.sequences).logits[0, -5:-1].float())


def run_training_step(model, tokens, mask):
    """Returns the real tokens' log-probabilities, and the gradients."""
    log_probabilities = compute_log_probabilities(model, tokens, mask).gather(2, tokens[..., None])[mask.bool()]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return log_probabilities, *torch.autograd.grad(log_probabilities.mean(), parameters)


@all_models
def test_gradients_repeat_and_match_eager_attention(name, dtype):
    model = build_model(name, dtype)
    tokens, mask = pad_sequences([generate_tokens(model, LENGTH - padding) for padding in (5, 0, 9)], "left")
    mask[1, -3:] = 0
    first = run_training_step(model, tokens, mask)
    assert all(map(torch.equal, run_training_step(model, tokens, mask), first))
    bi.disable()
    model.set_attn_implementation("eager")
    expected = run_training_step(model, tokens, mask)
    # In bf16, near ties in a router send a few tokens to other experts.
    tolerance = 1e-2 if dtype == torch.float32 else 0.25 if name in ("qwen3_moe", "gpt_oss") else 0.05
    noise_floor = 1e-3 * max(gradient.float().norm() for gradient in expected[1:])
    for actual, other in zip(first, expected, strict=True):
        assert (actual - other).float().norm() <= tolerance * (other.float().norm() + noise_floor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", OTHER_ARCHITECTURES)
@torch.no_grad()
def test_other_architectures_match_eager_attention(kind, dtype):
    if kind in ("llama4_text", "modernbert"):
        warnings.filterwarnings("ignore", ".*custom mask")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 99, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | OTHER_ARCHITECTURES[kind])
    tokens, mask = pad_sequences([torch.randint(3, 99, (length,), device=DEVICE) for length in (20, 13)], "right")
    inputs = {"input_ids": tokens, "attention_mask": mask}
    inputs |= {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    results = []
    for attention in ("gemm_bi", "eager"):
        torch.manual_seed(3)
        model = transformers.AutoModel.from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=attention)
        results.append(model.to(DEVICE).eval()(**inputs).last_hidden_state[mask.bool()].float())
    assert (results[0] - results[1]).norm() < (1e-5 if dtype == torch.float32 else 0.03) * results[1].norm()


@torch.no_grad()
def test_a_custom_mask_is_applied_and_reported():
    model = build_model("gpt2")
    tokens = generate_tokens(model, 2, 12)
    is_visible = (torch.rand(2, 1, 12, 12, device=DEVICE) < 0.5) | torch.eye(12, dtype=torch.bool, device=DEVICE)
    mask = torch.where(is_visible, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    with pytest.warns(bi.NotInvariantWarning, match="custom mask"):
        actual = model(tokens, attention_mask=mask).logits
    bi.disable()
    with pytest.warns(bi.NotInvariantWarning, match="until gemm_bi.torch.enable"):
        model(tokens)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(actual, model(tokens, attention_mask=mask).logits, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_compiled_model_is_invariant(name):
    torch.compiler.reset()
    model = build_model(name)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    sequences = [generate_tokens(model, LENGTH // 2 - padding) for padding in (5, 0, 9)]
    batched = run_training_step(compiled, *pad_sequences(sequences, "left"))
    assert all(map(torch.equal, run_training_step(compiled, *pad_sequences(sequences, "left")), batched))
    with torch.no_grad():
        tokens, mask = pad_sequences(sequences[:1], "left")
        alone = compute_log_probabilities(compiled, tokens, mask).gather(2, tokens[..., None])[0]
    assert_equal_bits(alone, batched[0][: len(alone)])


@requires_gpu
@pytest.mark.parametrize("has_one_key_tile_length", [False, True])
@torch.no_grad()
def test_decode_in_a_cuda_graph(monkeypatch, has_one_key_tile_length):
    if has_one_key_tile_length and not _fused._has_one_key_tile_length(torch.device(DEVICE)):
        pytest.skip("this GPU's flash kernels have different key tiles")
    monkeypatch.setattr(_fused, "_has_one_key_tile_length", lambda device: has_one_key_tile_length)
    model, graph = build_model("llama"), torch.cuda.CUDAGraph()
    sequence, cache = generate_tokens(model, LENGTH - 5), transformers.StaticCache(model.config, LENGTH)
    tokens, mask = pad_sequences([sequence, generate_tokens(model, LENGTH)], "left")
    compute_log_probabilities(model, tokens[:, :-3], mask[:, :-3], past_key_values=cache)
    token, positions = tokens[:, -3:-2].clone(), mask[:, :-3].sum(1, keepdim=True)
    with torch.cuda.graph(graph):
        logits = model(token, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
    expected = model(sequence[None]).logits[0]
    for index in (-3, -2, -1):
        token.copy_(tokens[:, index, None])
        graph.replay()
        positions += 1
        assert have_equal_bits(logits[0, 0], expected[index])


@requires_gpu
@torch.no_grad()
def test_generate_with_compiled_decode_is_invariant():
    torch.compiler.reset()
    model = build_model("llama")
    tokens, mask = pad_sequences([generate_tokens(model, length) for length in (90, 85, 70)], "left")
    # With a static cache, `generate` compiles the decode step into a CUDA graph.
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"pad_token_id": 0, "cache_implementation": "static"}
    batched = model.generate(input_ids=tokens, attention_mask=mask, **options)
    alone = model.generate(input_ids=tokens[1:2, 5:], attention_mask=mask[1:2, 5:], **options)
    assert_equal_bits(torch.stack(batched.logits)[:, 1], torch.stack(alone.logits)[:, 0])


@requires_gpu
@pytest.mark.parametrize(("head_size", "value_size"), [(32, 32), (80, 80), (192, 128), (256, 256), (20, 20)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_at_other_head_sizes(dtype, head_size, value_size):
    query, key, value = (
        randn(2, heads, 333, size, dtype=dtype, grad=True)
        for heads, size in [(6, head_size), (2, head_size), (2, value_size)]
    )
    attend = functools.partial(compute_attention, None, attention_mask=None, is_causal=True)
    prefill, _ = attend(query, key, value)
    for end in (1, 130, 333):
        decode, _ = attend(query[1:, :, end - 1 : end], key[1:, :, :end], value[1:, :, :end])
        assert have_equal_bits(decode, prefill[1:, end - 1 : end])
    expected = F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(prefill.double(), expected.transpose(1, 2), rtol=0.02, atol=0.02)
    # The output is linear in the values, if the backward pass drops the same weights as the forward pass.
    dropped, _ = attend(query, key, value, dropout=0.5)
    (gradient,) = torch.autograd.grad(dropped, value, dropped)
    torch.testing.assert_close((gradient.double() * value).sum(), dropped.double().square().sum(), rtol=0.01, atol=0)
    assert not torch.equal(dropped, prefill)


@requires_gpu
@all_models
def test_no_cublas_kernel_runs(name, dtype):
    model = build_model(name, dtype)
    step = functools.partial(
        run_training_step, model, *pad_sequences([generate_tokens(model, n) for n in (9, 40)], "left")
    )

    def list_library_gemms():
        names = (name for name in list_kernel_names(step) if "gbi::" not in name and "flash" not in name)
        return [name for name in names if re.search("gemm|gemv|cublas|nvjet|cutlass|xmma|splitk", name, re.IGNORECASE)]

    assert list_library_gemms() == []
    bi.disable()
    model.set_attn_implementation("eager")
    assert list_library_gemms() != []


@requires_gpu
@pytest.mark.parametrize("name", [*DECODERS, "bert"])
@torch.no_grad()
def test_count_differing_tokens_beside_stock(name):
    """Prints the table of docs/pytorch.md."""
    model = build_model(name)
    batch, counts = generate_tokens(model, 64, 128), {}
    for attention in ("gemm_bi", "eager" if name == "gpt_oss" else "sdpa"):
        model.set_attn_implementation(attention)
        run, tokens = functools.partial(compute_log_probabilities, model), batch[:1]
        results = [run(batch)[0], run(*pad_sequences([tokens[0], batch[1:3].flatten()[:133]], "left"))[0, 5:]]
        if name != "bert":
            cache = transformers.DynamicCache(config=model.config)
            results.append(torch.cat([run(token, past_key_values=cache)[0] for token in tokens.split(1, 1)]))
        counts[attention] = [count_differing_tokens(result, run(tokens)[0]) for result in results]
        bi.disable()
    print(f"{name}: of 128 tokens, those that differ in a batch of 64, with left padding, and in decode: {counts}")
    assert not any(counts["gemm_bi"])


def test_check_invariance_on_a_model():
    model = build_model("qwen3_moe")
    inputs = {"input_ids": generate_tokens(model, 4, 3)}
    assert bi.check_invariance(model, inputs)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output * len(output))
    assert bi.check_invariance(model, inputs).module == "model.layers.1.mlp (Qwen3MoeSparseMoeBlock)"
