"""A trained language model on the U85: python -m benchmarks.language_model [MODEL]"""

import sys
import time

import torch

import armc
from examples.language_model import IN_DRAM, TEXTS, compile_model, generate, load

TARGET = "ethos-u85-256"
PROMPT, SCORED = 16, 100  # tokens of each text
UNSEEN = (
    "Bees find their way home by the position of the sun, even when clouds hide it. A worker that has found flowers "
    "returns to the hive and performs a dance on the comb. The angle of the dance tells the others which way to fly, "
    "and its length tells them how far. Scientists doubted this for many years, until they fitted bees with tiny "
    "radar tags and followed them across a field. Farmers care about these results because most fruit trees depend "
    "on insects, and a poor spring for the bees usually means a poor harvest in the autumn. Some now rent hives for "
    "a few weeks each year.",
    "When the last train had left, Tom walked back along the empty platform and sat down beside the ticket office. "
    "He had no money for a hotel, and his phone was almost dead. An old woman who was sweeping the floor stopped and "
    'looked at him. "You can\'t stay here," she said, "but my son has a bakery across the road, and he starts work at '
    'three." Tom thanked her, picked up his bag and went out into the rain. The shop was dark, but he could already '
    "smell the bread, and after a while somebody opened the door and asked him whether he knew how to wash dishes.",
)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    model, tokenizer = load(name)
    start = time.monotonic()
    texts = [tokenizer.encode(text) for text in TEXTS]
    program = compile_model(model, texts, TARGET, memory_mode=IN_DRAM, verify=False)
    print(f"compiled in {time.monotonic() - start:.0f} s: {len(program.data):,} bytes", flush=True)
    for method in program.report.methods:
        left = method.cpu_operators or "no CPU operator"
        print(f"{method.name}: {len(method.delegates)} delegates, {left}, {method.npu_cycles:,} cycles")
    print(*(f"{use.name}: {use.bytes:,} bytes of {use.memory}" for use in program.report.memory.uses), sep="\n")

    loaded, agreeing = armc.load(program), []
    for text in UNSEEN:
        tokens = tokenizer.encode(text)[: PROMPT + SCORED]
        for method, inputs in model.calls(tokens, PROMPT):
            with torch.no_grad():
                expected, actual = getattr(model, method)(*inputs), loaded.run(method, *inputs)
            agreeing += [bool(expected.argmax() == scores.argmax()) for scores in actual]
        print(f"the next token agrees on {sum(agreeing)} of {len(agreeing)}", flush=True)
    print(tokenizer.decode(list(generate(model, loaded.run, tokenizer.encode("The capital of France is"), 12))))


if __name__ == "__main__":
    main(*sys.argv[1:])
