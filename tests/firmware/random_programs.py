"""Small random programs with several methods, state, branches and loops, and their self-tests on emulated cores.

They are tiny on purpose: a compiler inlines and unrolls such code, and so finds every freedom that the C leaves it.
"""

import random
from dataclasses import dataclass

import torch
from torch import nn

import armc
from tests.firmware import toolchains

OPERATORS = [
    lambda layers, a, b: layers[0](b),
    lambda layers, a, b: layers[1](b).relu(),
    lambda layers, a, b: (layers[0](a) + b).tanh(),
    lambda layers, a, b: layers[2](b[:, None]).amax(1),
    lambda layers, a, b: a + b,
    lambda layers, a, b: a / 2 - b,
    lambda layers, a, b: a.sigmoid() * b,
    lambda layers, a, b: torch.minimum(a, b),
    lambda layers, a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    lambda layers, a, b: b.softmax(1),
    lambda layers, a, b: b.flip(1),
    lambda layers, a, b: b.clamp(-0.4, 0.8),
]


@dataclass(frozen=True)
class Apply:
    operator: int
    other: int  # an earlier value, counted back from the last

    def __call__(self, layers, values, flags):
        return OPERATORS[self.operator](layers, values[-1 - self.other % len(values)], values[-1])


@dataclass(frozen=True)
class Branch:
    flag: int
    if_true: tuple
    if_false: tuple

    def __call__(self, layers, values, flags):
        return torch.cond(
            flags[0, self.flag] > 0,
            lambda: run(self.if_true, layers, values, flags)[-1].clone(),
            lambda: run(self.if_false, layers, values, flags)[-1].clone(),
        )


@dataclass(frozen=True)
class Loop:
    iterations: int
    body: tuple

    def __call__(self, layers, values, flags):
        def step(count, carried):
            return count + 1, run(self.body, layers, [*values, carried], flags)[-1].tanh()

        start = torch.zeros((), dtype=torch.int64), values[-1].clone()
        return torch.while_loop(lambda count, carried: count < self.iterations, step, start)[1]


def run(steps, layers, values, flags):
    for step in steps:
        values = [*values, step(layers, values, flags)]
    return values


def random_steps(chance, depth=0):
    steps = []
    for _ in range(chance.randint(1, 4 if depth == 0 else 2)):
        kind = chance.random() * (1 + 2 * depth)
        if depth < 2 and kind < 0.15:
            steps.append(Branch(depth, random_steps(chance, depth + 1), random_steps(chance, depth + 1)))
        elif depth < 2 and kind < 0.25:
            steps.append(Loop(chance.randint(2, 3), random_steps(chance, depth + 1)))
        else:
            steps.append(Apply(chance.randrange(len(OPERATORS)), chance.randrange(4)))
    return tuple(steps)


class RandomProgram(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        self.width = chance.choice([3, 4, 8, 12, 21, 64])
        square = [nn.Linear(self.width, self.width) for _ in range(2)]
        self.layers = nn.ModuleList([*square, nn.Conv1d(1, 2, 3, padding=1)])
        self.steps = {name: random_steps(chance) for name in ["forward", "second"][: chance.randint(1, 2)]}
        self.has_state = chance.random() < 0.6
        self.register_buffer("memory", torch.randn(1, self.width))

    def _method(self, name, x, flags):
        values = run(self.steps[name], self.layers, [self.memory.clone(), x], flags)
        if self.has_state:
            self.memory.copy_((values[-1] + values[0]).tanh())
        return values[-1].clone(), values[len(values) // 2].tanh()

    def forward(self, x, flags):
        return self._method("forward", x, flags)

    def second(self, x, flags):
        return self._method("second", x, flags)

    def calls(self, count):
        return [
            (name, (torch.randn(1, self.width), torch.randn(1, 2).sign())) for name in self.steps for _ in range(count)
        ]


def write(seed, core, folder):
    """Gives the path of the C."""
    torch.manual_seed(seed)
    model = RandomProgram(seed).eval()
    program = armc.compile(
        model, None, core, methods=dict(model.calls(1)), calibration=model.calls(12), verify_samples=2
    )
    return toolchains.written(program, folder / f"program_{seed}", f"program_{seed}")


def failures(sources, core, toolchain, level, folder):
    """Runs all the self-tests in one image, and gives the names of those that fail."""
    lines = ["#include <stdio.h>", *(f"int {source.stem}_self_test(void);" for source in sources)]
    lines += ["int main(void) {", 'FILE *failed = fopen("failed.txt", "w");']
    lines += [f'if ({source.stem}_self_test()) fputs("{source.stem}\\n", failed);' for source in sources]
    (folder / "main.c").write_text("\n".join([*lines, "return fclose(failed); }"]))
    objects = [toolchains.compiled(source, core, level, toolchain=toolchain) for source in sources]
    status = toolchains.emulate(core, folder, "main.c", *objects)
    assert status == 0, f"the image ended with status {status}"
    return (folder / "failed.txt").read_text().split()
