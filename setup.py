"""Builds the core with csrc/Makefile, then the PyTorch extension beside it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

BUILD = Path(__file__).resolve().parent / "build"
CORE = BUILD / "core"


def find_cuda() -> tuple[str, str] | None:
    """Return the toolkit's header and library folders, if both it and torch have CUDA."""
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None or torch.version.cuda is None:
        return None
    # nvcc may be a wrapper, and toolkits differ in layout, so ask it.
    command = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r'"-I([^"]+)"', report)[0], re.findall(r'"-L([^"]+)"', report)[-1]


CUDA = find_cuda()


def compile_flags() -> list[str]:
    """Return the shim's flags, for the compiler and for clang-tidy."""
    foreign = [*include_paths(), sysconfig.get_path("include"), *(CUDA[:1] if CUDA else [])]
    return [
        "-std=c++20",
        "-O2",
        "-g0",
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        f"-iquote{BUILD.parent}",
        *(f"-isystem{folder}" for folder in foreign),
        *(["-DTCCL_WITH_CUDA"] if CUDA else []),
    ]


class Build(BuildExtension):
    """Keeps its objects in build/, so that pip and make share them."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp = str(BUILD / f"shim-{sys.implementation.cache_tag}-{torch.__version__}")

    def run(self) -> None:
        if CUDA is None:
            print("tccl: no nvcc, or a torch without CUDA: building the CPU engine alone")
        make = ["make", "-C", "csrc", f"-j{os.cpu_count()}", f"BUILD={CORE}"]
        subprocess.run(make if CUDA else [*make, "CUDA=0"], check=True)
        super().run()
        package = Path(self.get_ext_fullpath("tccl._C")).parent
        self.copy_file(str((CORE / "libtccl.so").resolve()), str(package))
        (package / "torch_version.txt").write_text(f"{torch.__version__}\n")
        (BUILD / "compile_flags.txt").write_text("\n".join(compile_flags()) + "\n")


setup(
    ext_modules=[
        CppExtension(
            "tccl._C",
            ["csrc/torch/UnifiedSource.cpp"],
            extra_compile_args=compile_flags(),
            library_dirs=[str(CORE), *(CUDA[1:] if CUDA else [])],
            libraries=["tccl", *(["c10_cuda", "cudart"] if CUDA else [])],
            extra_link_args=["-Wl,-rpath,$ORIGIN"],
        )
    ],
    cmdclass={"build_ext": Build},
    # ninja decides what to compile; setuptools alone would miss a change of header or of torch.
    options={"build_ext": {"force": True}},
)
