"""Builds the core with csrc/Makefile, then the PyTorch extension beside it."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))  # which pip leaves out

from csrc import toolkit  # noqa: E402

BUILD = ROOT / "build"
CORE = BUILD / "core"
CUDA = toolkit.find()


def compile_flags() -> list[str]:
    """Return the shim's flags, for the compiler and for clang-tidy."""
    foreign = [*include_paths(), sysconfig.get_path("include"), *([CUDA.headers] if CUDA else [])]
    return [
        "-std=c++20",
        "-O2",
        "-g0",
        "-fvisibility=hidden",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        f"-iquote{ROOT}",
        *(f"-isystem{folder}" for folder in foreign),
        *(["-DTCCL_WITH_CUDA"] if CUDA else []),
    ]


def link_flags() -> list[str]:
    """torch has loaded its own CUDA runtime by then. One of another version needs its folder."""
    flags = ["-Wl,-rpath,$ORIGIN"]
    if CUDA:
        flags.append(str(CUDA.runtime))
    if CUDA and CUDA.runtime.suffix != f".{torch.version.cuda.split('.')[0]}":
        flags.append(f"-Wl,-rpath,{CUDA.runtime.parent}")
    return flags


class Build(BuildExtension):
    """Keeps its objects in build/, so that pip and make share them."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.build_temp = str(BUILD / f"shim-{sys.implementation.cache_tag}-{torch.__version__}")

    def run(self) -> None:
        if CUDA is None and toolkit.is_needed():
            sys.exit(toolkit.advice())
        if CUDA is None:
            print("tccl: no nvcc, or a torch without CUDA: building the CPU engine alone")
        make = [*toolkit.MAKE, f"-j{os.cpu_count()}", f"BUILD={CORE}"]
        subprocess.run(make if CUDA else [*make, "CUDA=0"], check=True)
        super().run()
        package = Path(self.get_ext_fullpath("tccl._C")).parent
        self.copy_file(str((CORE / "libtccl.so").resolve()), str(package))
        (package / "torch_version.txt").write_text(f"{torch.__version__}\n")
        if self.inplace:  # clang-tidy's, which a build for another torch must not replace
            (BUILD / "compile_flags.txt").write_text("\n".join(compile_flags()) + "\n")


class Wheel(bdist_wheel):
    """Asks for the torch that it was built against, since no other can load it."""

    def write_wheelfile(self, wheelfile_base: str, *arguments: str) -> None:
        super().write_wheelfile(wheelfile_base, *arguments)
        metadata = Path(wheelfile_base, "METADATA")
        exact = f"Requires-Dist: torch=={torch.__version__.partition('+')[0]}"
        text = re.sub(r"(?m)^Requires-Dist: torch\b.*", exact, metadata.read_text("utf-8"), count=1)
        metadata.write_text(text, "utf-8")


setup(
    ext_modules=[
        CppExtension(
            "tccl._C",
            ["csrc/torch/UnifiedSource.cpp"],
            extra_compile_args=compile_flags(),
            library_dirs=[str(CORE)],
            libraries=["tccl", *(["c10_cuda"] if CUDA else [])],
            extra_link_args=link_flags(),
        )
    ],
    cmdclass={"build_ext": Build, "bdist_wheel": Wheel},
    # ninja decides what to compile; setuptools alone would miss a change of header or of torch.
    options={"build_ext": {"force": True}},
)
