"""Compiles a Hugging Face causal language model as two methods that share its cache, and writes with the .pte.

python examples/language_model.py "Once upon a time" [MODEL [U85]]
"""

import sys
from pathlib import Path

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import armc

IN_DRAM = "Dedicated_Sram_384KB"
TEXTS = (
    "Turn on the kitchen lights and set a timer for ten minutes, please. Sure! The lights are on, and the timer "
    "will ring at 7:45. Do you want me to read the next step of the recipe? First melt the butter, then add 2 eggs.",
    "The river rises in the northern hills and flows south for 300 kilometres before it meets the sea. In 1887, "
    "engineers built a stone bridge at its mouth, and the town that grew there soon became a busy port.\n\nToday,",
    '"Where did you hide the key?" asked Mara. Her brother said nothing. He looked out of the window, where the '
    "snow was still falling, and wondered whether anyone would come to look for them before the morning.",
    "Question: Why is the sky blue?\nAnswer: Air scatters short waves of light more strongly than long ones.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\nThis function computes the average of a list.",
)


class LanguageModel(nn.Module):
    """`prefill` reads a chunk of tokens into the cache. `decode` reads one, and scores the next.

    Each text begins with the token `first`, which is in the cache from the start. A trained model parks its spare
    attention on the first token, whose activations are so large that no scale would serve both it and the others.
    """

    def __init__(self, model, first, length=128, chunk=16):
        super().__init__()
        self.model, self.length, self.chunk = model.eval(), length, chunk
        self.cache = StaticCache(config=model.config, max_cache_len=length)
        with torch.no_grad():
            model(torch.tensor([[first]]), cache=self.cache)
        for number, layer in enumerate(self.cache.layers):
            self.register_buffer(f"keys_{number}", layer.keys)
            self.register_buffer(f"values_{number}", layer.values)

    def cache_at(self, position):
        for number, layer in enumerate(self.cache.layers):
            layer.keys, layer.values = self.get_buffer(f"keys_{number}"), self.get_buffer(f"values_{number}")
            layer.cumulative_length = position[0].clone()
        return self.cache

    def prefill(self, tokens, position):
        self.model.base_model(tokens, cache=self.cache_at(position))

    def decode(self, token, position):
        return self.model(token, cache=self.cache_at(position)).logits[0]

    def calls(self, tokens, prompt):
        """Those that read a text, whose first tokens are a prompt. What pads a chunk is never attended to."""
        for start in range(0, prompt, self.chunk):
            chunk = (tokens[start : start + self.chunk] * self.chunk)[: self.chunk]
            yield "prefill", (torch.tensor([chunk]), torch.tensor([1 + start]))
        for at in range(prompt, len(tokens)):
            yield "decode", (torch.tensor([[tokens[at]]]), torch.tensor([1 + at]))


def compile_model(model, texts, target, **options):
    """`texts` are lists of tokens. Calibration must see the cache full, so they are also read one after another."""
    joined = [token for text in texts for token in text]
    joined = (joined * model.length)[: model.length - 1]
    sequences = [list(model.calls(text, len(text) - model.chunk)) for text in texts]
    sequences.append(list(model.calls(joined, (len(joined) - 1) // model.chunk * model.chunk)))
    methods = dict(sequences[0])
    return armc.compile(model, target=target, methods=methods, calibration_sequences=sequences, int16=True, **options)


def generate(model, run, prompt, count):
    """Yields the likeliest next token, time after time. `run` calls a method by its name."""
    tokens = list(prompt)
    for method, inputs in model.calls(tokens, len(tokens) - 1):
        results = run(method, *inputs)
    for position in range(len(tokens) + 1, min(len(tokens) + 1 + count, model.length)):
        yield (token := int(results[0].argmax()))
        results = run("decode", torch.tensor([[token]]), torch.tensor([position]))


def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return LanguageModel(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), first), tokenizer


def main(prompt, name="HuggingFaceTB/SmolLM2-135M-Instruct", target="ethos-u85-256"):
    model, tokenizer = load(name)
    path = Path(f"{Path(name).name}-{target}.pte")
    if not path.exists():
        compile_model(model, [tokenizer.encode(text) for text in TEXTS], target, memory_mode=IN_DRAM).save(path)
    print(prompt, end="")
    for token in generate(model, armc.load(path).run, tokenizer.encode(prompt), 24):
        print(tokenizer.decode(token), end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
