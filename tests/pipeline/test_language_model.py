"""The example of a language model, and what keeps a large one small and fast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import armc
from examples.language_model import LanguageModel, compile_model, generate
from tests.support import U85, build, snr_db

IN_DRAM = {"memory_mode": "Dedicated_Sram_384KB"}


def test_the_program_writes_what_the_float_model_writes():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes))
    program = compile_model(LanguageModel(llama, 1, 24, 4), torch.randint(64, (6, 12)).tolist(), U85, verify=False)
    assert [(len(each.delegates), each.cpu_operators) for each in program.report.methods] == [(1, {})] * 2
    loaded, scores, prompt = armc.load(program), [], [5, 9, 33, 2, 17, 40, 8]

    def run(method, *inputs):
        scores.extend(results := loaded.run(method, *inputs))
        return results

    written = list(generate(LanguageModel(llama, 1, 24, 4), run, prompt, 8))
    with torch.no_grad():
        expected = llama(torch.tensor([[1, *prompt, *written]])).logits[0, len(prompt) :]
    assert snr_db(expected, torch.cat(scores)) > 28
    assert sum(map(int.__eq__, written, expected.argmax(1).tolist())) >= 7


def test_a_large_embedding_keeps_8_bits_and_its_quiet_rows_under_int16():
    table = nn.Embedding(4096, 64)
    table.weight.data[1::2] /= 30
    quiet = [(torch.tensor([[1, 77, 4095]]),)]
    built = build(table, lambda: (torch.randint(4096, (1, 3)),), U85, int16=True, tests=quiet)
    assert built.is_whole and built.snr_db > 38 and len(built.program.data) < 1.1 * 4096 * 64


@pytest.mark.parametrize(("count", "int16"), [(1, True), (4, True), (4, False)])
def test_a_write_to_a_cache_in_dram_needs_no_scatter(count, int16):
    def sample():
        return torch.randn(3, 64, 32), torch.randperm(64)[:count], torch.randn(3, count, 32)

    built = build(lambda cache, at, new: cache.index_copy(1, at, new), sample, U85, int16=int16, **IN_DRAM)
    assert built.is_whole and not built.operators["SCATTER"] and built.snr_db > (70 if int16 else 34)


@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_queries_copy_no_key(is_causal):
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    built = build(attend, [(1, 6, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], U85)
    assert built.is_whole and built.snr_db > 28 and "expand" not in built.method.delegated_operators
