"""Builds the C that armc writes, and runs it: on the host as a shared library, or under QEMU."""

import atexit
import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from armc.pte import ethos_u, reader
from armc.runtime.ethos_u import Interpreter

BOARD = Path(__file__).parents[2] / "examples/qemu"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wshadow", "-Wdouble-promotion", "-O2"]
MACHINES = {"cortex-m0plus": "mps2-an385", "cortex-m4": "mps2-an386", "cortex-m55": "mps3-an547"}
INSTRUCTIONS_PER_TICK = {"cortex-m0plus": 40, "cortex-m4": 40, "cortex-m55": 31.25}  # of SysTick
TOOLCHAINS, LEVELS = ("gcc", "clang"), ("-O0", "-Os", "-O2", "-O3")
_WITHOUT_FPU = ("cortex-m0", "cortex-m0plus", "cortex-m3", "cortex-m23")
_SIZE = ctypes.c_size_t


def vendor(part):
    folder = Path(os.environ.get("ARMC_VENDOR", "")) / part
    if "ARMC_VENDOR" not in os.environ:
        pytest.skip("ARMC_VENDOR does not name a folder with ethos-u-core-driver: see docs/firmware.md")
    assert folder.is_dir(), f"ARMC_VENDOR has no {part}"
    return folder.resolve()


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), input="", capture_output=True, text=True, timeout=300, **settings)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def _newlib():
    """Clang brings no C library for bare metal, so it reads the headers of GCC's."""
    listing = run("arm-none-eabi-gcc", "-xc", "-M", "-include", "newlib.h", "-")
    return Path(re.search(r"\S+/newlib\.h", listing)[0]).parent


def compiler(core=None, toolchain="gcc"):
    if core is None:
        return ["cc", "-fPIC"]
    flags = ["-mthumb", f"-mcpu={core}", f"-mfloat-abi={'soft' if core in _WITHOUT_FPU else 'hard'}"]
    if toolchain == "clang":
        return ["clang", "--target=arm-none-eabi", "-fshort-enums", "-isystem", _newlib(), *flags]
    return ["arm-none-eabi-gcc", *flags]


def compiled(source, core=None, *flags, toolchain="gcc"):
    """A level in `flags` replaces -O2."""
    includes = [f"-I{vendor('ethos-u-core-driver/include')}"] if "ethosu_driver.h" in source.read_text() else []
    run(*compiler(core, toolchain), *STRICT, *includes, *flags, "-c", source, "-o", source.with_suffix(".o"))
    return source.with_suffix(".o")


def written(program, folder, name="model"):
    program.save_firmware(folder, name)
    return folder / f"{name}.c"


def damage(source, array):
    """Flips one bit in the first array whose name begins so."""
    pattern = rf"(uint8_t {array}\w*\[.*\n +0x)(..)"
    text, count = re.subn(pattern, lambda m: f"{m[1]}{int(m[2], 16) ^ 1:02x}", source.read_text(), count=1)
    assert count
    source.write_text(text)


def sections(file):
    return {name: int(size) for name, size in re.findall(r"^(\.\S+) +(\d+)", run("size", "-A", file), re.MULTILINE)}


@functools.cache
def _workshop():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return Path(folder)


@functools.cache
def _driver():
    root, folder = vendor("ethos-u-core-driver"), _workshop()
    (folder / "cmsis_compiler.h").write_text("#include <stdlib.h>\n#define __WFE() abort()\n#define __SEV()\n")
    flags = ["-DETHOSU55", "-DETHOSU_LOG_ENABLE=0", f"-I{root}/include", f"-I{root}/src", f"-I{folder}"]
    run(*compiler(), *flags, "-c", root / "src/ethosu_driver.c", Path(__file__).with_name("npu.c"), cwd=folder)
    return [folder / "ethosu_driver.o", folder / "npu.o"]


def pointers(header):
    """For each method's function in a header, the functions that give its inputs and its outputs."""
    found, sides = {}, ([], [])
    for qualifier, star, name in re.findall(r"^(const )?\w+ (\*?)(\w+)\(void\);", header.read_text(), re.MULTILINE):
        if star:
            sides[bool(qualifier)].append(name)
        else:
            found[name], sides = sides, ([], [])
    return found


def _memory(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Host:
    """Loads a program's C beside Arm's own driver, whose NPU is armc's interpreter."""

    def __init__(self, source, data, *flags, fast_memory=None):
        self.methods, self.pointers = reader.read(data), pointers(source.with_suffix(".h"))
        self.events, self.fault, self.is_broken = [], None, False
        blobs = [each.blob for method in self.methods for each in method.delegates]
        self._blobs = {bytes(ethos_u.unpack(blob)["cmd_data"]): blob for blob in blobs}
        prefix, hooks = source.stem.upper(), _workshop() / "hooks.h"
        hooks.write_text("#include <stddef.h>\nextern void (*on_cache)(const char *, const void *, size_t);\n")
        cache = [
            f'-D{prefix}_{x.upper()}_DCACHE(at, bytes)=on_cache("{x}", at, bytes)' for x in ("clean", "invalidate")
        ]
        objects = [compiled(source, None, "-include", hooks, *cache, *flags)]
        library = tempfile.mkstemp(".so", dir=_workshop())[1]  # a name that was loaded before would not be again
        run(*compiler(), "-shared", "-Wl,-z,defs", *objects, *(_driver() if blobs else ()), "-lm", "-o", library)
        self.library = ctypes.CDLL(library)
        if blobs:
            pointer, integer = ctypes.c_void_p, ctypes.c_int
            job = ctypes.CFUNCTYPE(
                integer, pointer, integer, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(_SIZE), integer
            )
            on_cache = ctypes.CFUNCTYPE(None, ctypes.c_char_p, pointer, _SIZE)
            self._callbacks = job(self._job), on_cache(lambda name, *span: self.events.append((name.decode(), *span)))
            address, size = fast_memory or (None, 0)
            assert self.library.attach_npu(*self._callbacks, pointer(address), _SIZE(size)) == 0

    def _job(self, payload, size, bases, sizes, count):
        try:
            self.events.append(("run", *((bases[at], sizes[at]) for at in range(count))))
            commands, weights, scratch = ctypes.string_at(payload, size), *(_memory(bases[n], sizes[n]) for n in (0, 1))
            inputs, outputs = (ethos_u.ports(ethos_u.unpack(self._blobs[commands]), x) for x in ("inputs", "outputs"))
            npu = Interpreter(ethos_u.pack(commands, weights.tobytes(), len(scratch), inputs, outputs), sizes[2])
            results = npu([scratch[span.address :][: span.shape[0]] for span in npu.inputs])
            scratch[:] = 0xA5  # whatever else the C kept there is lost
            for span, result in zip(npu.outputs, results, strict=True):
                scratch[span.address :][: span.shape[0]] = result
            return not self.is_broken
        except Exception as fault:  # it cannot cross the C
            self.fault = fault
            return False

    def place(self, name, size):
        function = getattr(self.library, name)
        function.restype = ctypes.c_void_p
        return _memory(function(), size)

    def status(self, inputs, method=0):
        name = list(self.pointers)[method]
        for pointer, array in zip(self.pointers[name][0], map(np.ascontiguousarray, inputs), strict=True):
            self.place(pointer, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
        return getattr(self.library, name)()

    def __call__(self, inputs, method=0):
        assert self.status(inputs, method) == 0, self.fault
        pairs = zip(list(self.pointers.values())[method][1], self.methods[method].outputs, strict=True)
        return [self.place(name, x.nbytes).view(x.dtype).reshape(x.shape).copy() for name, x in pairs]


_MAIN = """
#include <stdio.h>
#include "{name}.h"
#define EACH(io, pointer, COUNT, file) io((void *)pointer(), sizeof *pointer(), COUNT, file)
int main(void) {{
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    int status = {name}_self_test();
    for (int call = 0; call < {calls} && !status; call++) {{ {reads} status = {function}(); {writes} }}
    fclose(out);
    return status;
}}
"""


def on_board(source, core, samples, *flags, toolchain="gcc"):
    """The exit status, which is the self-test's if that fails, and the bytes of every sample's outputs."""
    folder, (function, sides) = source.parent, next(iter(pointers(source.with_suffix(".h")).items()))
    reads, writes = (
        " ".join(f"EACH({io}, {name}, {name.upper()}_COUNT, {file});" for name in names)
        for names, io, file in zip(sides, ("fread", "fwrite"), ("in", "out"), strict=True)
    )
    main = _MAIN.format(name=source.stem, calls=len(samples), function=function, reads=reads, writes=writes)
    (folder / "main.c").write_text(main)
    (folder / "in.bin").write_bytes(b"".join(np.asarray(x).tobytes() for sample in samples for x in sample))
    built = compiled(source, core, *flags, toolchain=toolchain)
    return emulate(core, folder, "main.c", built), (folder / "out.bin").read_bytes()


def emulate(core, folder, *parts):
    """Links an image and gives its exit status. The board's clock counts instructions."""
    link = ["--specs=rdimon.specs", "-nostartfiles", f"-T{BOARD}/board.ld", "-Wl,--gc-sections", "-o", "image.elf"]
    run(*compiler(core), BOARD / "start.c", *parts, "-lm", *link, cwd=folder)
    qemu = f"qemu-system-arm -M {MACHINES[core]} -nographic -nic none -semihosting -icount shift=0 -kernel image.elf"
    return subprocess.run(qemu.split(), cwd=folder, input="", capture_output=True, timeout=300).returncode
