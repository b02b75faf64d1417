"""Builds the stand-in for this interpreter's torch, unless it is cached, and prints its folder.

With --includes it prints the folders of the CUDA headers instead, as a CMake list.
Where something that it needs is missing, it says what, and exits with 77.
"""

import ast
import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / "build" / "cuda-stand-in"
LIBRARY = "libcuda.so.1"
COMPILER = shlex.split(os.environ.get("CXX") or "c++")
SKIPPED = 77
CUDA_MAJOR = 13  # Signatures and structures differ between major versions.
HEADERS = ["cuda.h", "cuda_runtime_api.h", "crt/host_defines.h", "cublasLt.h", "cudnn.h"]
TORCH_LIBRARIES = ["torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc"]
STOOD_IN_FOR = re.compile(r"_*cuda[A-Z]|cublas|cudnn|cu[A-Z]")
# These work without a GPU, or are not the driver's, so NVIDIA's libraries keep them.
LEFT_TO_NVIDIA = re.compile(
    r"cuFile|cudaGetError(Name|String)|cublasLtGetVersion"
    r"|cudnnGet(Version|ErrorString|Property|CudartVersion)"
)
EXPORTS = "{ global: cu*; __cuda*; stand_in_*; local: *; };\n"


def skip(reason):
    print(f"The CUDA stand-in cannot run: {reason}.", file=sys.stderr)
    sys.exit(SKIPPED)


def output_of(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"The CUDA stand-in did not build: {command[0]} failed.")
    return done.stdout


def find_torch():
    """Its folder. Importing it would take seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        skip(f"{sys.executable} has no torch")
    torch = Path(spec.origin).parent
    line = re.search(r"^cuda\b.*= *(.*)$", (torch / "version.py").read_text(), re.MULTILINE)
    cuda = line and ast.literal_eval(line[1])
    if not cuda:
        skip(f"the torch in {torch} is not a CUDA build")
    if not cuda.startswith(f"{CUDA_MAJOR}."):
        skip(f"it stands in for CUDA {CUDA_MAJOR}, and this torch is built for CUDA {cuda}")
    return torch


def is_of_another_cuda(folder):
    header = folder / "cuda.h"
    version = header.exists() and re.search(r"#define CUDA_VERSION (\d+)", header.read_text())
    return bool(version) and int(version[1]) // 1000 != CUDA_MAJOR


def find_includes(torch):
    """The folders that hold HEADERS. A toolkit may lack cuDNN, and torch's wheels lack crt/."""
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1]]
    candidates = [Path(toolkit, "include") for toolkit in (*toolkits, "/usr/local/cuda") if toolkit]
    candidates += sorted(torch.parent.glob("nvidia/*/include"))
    usable = [folder for folder in candidates if not is_of_another_cuda(folder)]
    # Triton's headers are of an older CUDA, but its crt/ serves.
    usable.append(torch.parent / "triton/backends/nvidia/include")
    found = {name: next((f for f in usable if (f / name).exists()), None) for name in HEADERS}
    if missing := [name for name, folder in found.items() if folder is None]:
        skip(
            f"there is no {', '.join(missing)} of CUDA {CUDA_MAJOR} in CUDA_HOME, beside nvcc, in "
            "/usr/local/cuda or in torch's wheels"
        )
    return sorted(set(found.values()), key=usable.index)


def symbols(*arguments):
    lines = output_of("nm", *arguments).splitlines()
    return {line.split()[-1].partition("@")[0] for line in lines if line}


def functions_needed(torch, flags):
    """What torch imports, and the whole driver, which torch and Triton look up by name."""
    libraries = [torch / "lib" / f"lib{name}.so" for name in TORCH_LIBRARIES]
    names = symbols("--dynamic", "--undefined-only", *filter(Path.exists, libraries))
    driver = output_of(*COMPILER, *flags, "-E", "-include", "cuda.h", "-x", "c++", os.devnull)
    names.update(re.findall(r"CUresult +(cu\w+)", driver))
    return {name for name in names if STOOD_IN_FOR.match(name) and not LEFT_TO_NVIDIA.match(name)}


def build(folder, torch, includes):
    """Each function that is needed and that our sources lack succeeds, and does nothing."""
    flags = ["-std=c++20", "-fPIC", *(f"-isystem{include}" for include in includes)]
    unity, ours, rest = folder / "unity.cpp", folder / "unity.o", folder / "rest.cpp"
    unity.write_text("".join(f'#include "{source}"\n' for source in sorted(HERE.glob("*.cpp"))))
    output_of(*COMPILER, *flags, "-O2", "-fno-semantic-interposition", "-c", unity, "-o", ours)

    lacking = sorted(functions_needed(torch, flags) - symbols("--defined-only", ours))
    rest.write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in lacking))
    exports, linked = folder / "exports.map", folder / "linked.so"
    exports.write_text(EXPORTS)
    linking = ["-shared", f"-Wl,-soname,{LIBRARY}", f"-Wl,--version-script={exports}", "-ldl"]
    output_of(*COMPILER, "-fPIC", ours, rest, *linking, "-o", linked)

    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to(LIBRARY)  # Triton links its launcher with -lcuda.
    linked.rename(folder / LIBRARY)  # Last, so that a build which is cut short does not count.


def cache_folder(torch, includes):
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h"), Path(__file__)])
    key = hashlib.sha256(repr([torch, includes, COMPILER]).encode())
    for path in (*sources, torch / "version.py"):
        key.update(path.read_bytes())
    return CACHE / key.hexdigest()[:16]


def main():
    torch = find_torch()
    includes = find_includes(torch)
    if sys.argv[1:] == ["--includes"]:
        print(*includes, sep=";")
        return
    folder = cache_folder(torch, includes)
    if not (folder / LIBRARY).exists():
        if missing := [tool for tool in (COMPILER[0], "nm") if not shutil.which(tool)]:
            skip(f"it needs a C++ compiler and its tools, and there is no {' or '.join(missing)}")
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / LIBRARY).exists():
                build(folder, torch, includes)
    print(folder)


if __name__ == "__main__":
    main()
