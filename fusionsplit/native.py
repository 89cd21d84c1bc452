"""The native plugin library: NVRTC's output embedded in plugins/, built by the user's C++ compiler."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusionsplit.engine.cuda import checked
from fusionsplit.engine.kernel import architectures, compile_kernel, find_plugin_sources, nvrtc
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.files import check_output_file, check_output_folder, new_file, new_folder

__all__ = ["LIBRARY_NAME", "build_library", "emit_source", "find_plugin_sources"]

Interface = Literal["v2", "v3"]

LIBRARY_NAME = "fusionsplit_barrier.dll" if sys.platform == "win32" else "libfusionsplit_barrier.so"
OLDEST_RELEASE = (8, 5)
HOW_TO_GET_HEADERS = (
    "Set TENSORRT_INCLUDE to the `include` folder of your TensorRT. The pip wheels have none: it is in the "
    "tarball, the libnvinfer-headers-dev package, and github.com/NVIDIA/TensorRT at your release's tag."
)


@dataclass(frozen=True)
class Headers:
    folder: Path
    major: int
    minor: int

    def __str__(self) -> str:
        return f"The headers in {self.folder} are those of TensorRT {self.major}.{self.minor}"


def build_library(
    output: Path,
    *,
    include: Path | None = None,
    interface: Interface | None = None,
    release: str | None = None,
) -> Path:
    """Build the library. It works with one major release of TensorRT: given `release`, with that one."""
    check_output_file(output)
    compiler = find_compiler()
    headers = find_headers(include, release)
    if interface == "v3" and headers.major < 10:
        raise BadInput(f"{headers}, which has only the v2 interface.")
    sources = find_plugin_sources()
    with tempfile.TemporaryDirectory(prefix="fusionsplit-") as scratch, new_file(output) as draft:
        Path(scratch, "images.h").write_text(_images_header(), encoding="utf-8")
        command = [
            *compiler,
            *library_flags(headers),
            *(["-DFUSIONSPLIT_V2"] if interface == "v2" else []),
            *("-I", scratch, str(sources / "kernel.cpp"), str(sources / "library.cpp")),
            # The registry keeps pointers into the library after loadLibrary has closed it.
            *("-Wl,-z,nodelete", "-fvisibility=hidden", "-pthread", "-ldl", "-o", str(draft)),
        ]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if result.returncode or not draft.is_file():
            raise Unavailable(
                f"{compiler[0]} could not build the plugin against {headers.folder}; set CXX to a C++17 "
                f"compiler or TENSORRT_INCLUDE to complete headers. It said:\n{result.stderr[:2000]}"
            )
    return output


def emit_source(folder: Path, *, interface: Interface | None = None) -> Path:
    """Write a CMake project that builds the library without fusionsplit, NVRTC or the CUDA toolkit."""
    sources = find_plugin_sources()
    check_output_folder(folder, [sources])
    images = _images_header()
    with new_folder(folder) as draft:
        # Contents only: an installation may be read-only, and the copy is for editing.
        for source in sources.rglob("*"):
            if source.suffix in (".h", ".cpp", ".cu", ".txt"):
                copy = draft / source.relative_to(sources)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy)
        (draft / "images.h").write_text(images, encoding="utf-8")
        if interface == "v2":
            project = draft / "CMakeLists.txt"
            text = re.sub(
                r"(option\(FUSIONSPLIT_V2 .*) OFF\)", r"\1 ON)", project.read_text(encoding="utf-8")
            )
            project.write_text(text, encoding="utf-8")
    return folder


def find_compiler() -> list[str]:
    if sys.platform == "win32":
        raise Unavailable(
            "On Windows the native plugin is built with CMake and Visual C++: start from "
            "`fusionsplit plugin build --emit-source DIR`."
        )
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise Unavailable(f"CXX names {chosen[0]}, which was not found; correct or unset it.")
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Unavailable("The native plugin needs a C++ compiler: install g++ or clang++, or set CXX.")


def library_flags(headers: Headers) -> list[str]:
    """What compiles a shared library against TensorRT's headers with no CUDA toolkit."""
    # Naming /usr/include would put it ahead of the C++ library's own headers, which breaks them.
    tensorrt = [] if headers.folder == Path("/usr/include") else ["-isystem", str(headers.folder)]
    return ["-std=c++17", "-O1", "-shared", "-fPIC", "-I", str(find_plugin_sources() / "shim"), *tensorrt]


def find_headers(include: Path | None = None, release: str | None = None) -> Headers:
    """The headers in `include`, else in TENSORRT_INCLUDE, else the system's."""
    if include is not None:
        folders = [include]
    elif os.environ.get("TENSORRT_INCLUDE"):
        folders = [Path(os.environ["TENSORRT_INCLUDE"])]
    else:
        folders = _system_folders()
    found = [headers for each in folders if (headers := _read(each) or _read(each / "include"))]
    if not found and include is not None:
        raise BadInput(f"{include} does not hold TensorRT's headers, NvInferVersion.h among them.")
    if not found:
        where = f" in {folders[0]}" if len(folders) == 1 else ""
        raise Unavailable(
            f"The native plugin needs TensorRT's headers; none were found{where}. {HOW_TO_GET_HEADERS}"
        )
    matching = [each for each in found if release is None or str(each.major) == release.split(".")[0]]
    if not matching:
        raise Unavailable(f"{found[0]}, but {release} is in use. {HOW_TO_GET_HEADERS}")
    if (matching[0].major, matching[0].minor) < OLDEST_RELEASE:
        raise Unavailable(f"{matching[0]}; the plugin needs 8.5 or newer, and TensorRT-RTX takes no plugins.")
    return matching[0]


def _system_folders() -> list[Path]:
    roots = [sys.prefix, "/usr/local", "/usr/local/tensorrt", "/opt/tensorrt", "/usr/local/cuda", "/usr"]
    return [*(Path(root, "include") for root in roots), *sorted(Path("/usr/include").glob("*-linux-gnu"))]


def _read(folder: Path) -> Headers | None:
    try:
        text = (folder / "NvInferVersion.h").read_text(encoding="utf-8", errors="replace")
        macros = dict(re.findall(r"^#define\s+(\w+)\s+(\w+)", text, re.MULTILINE))
        # Newer releases define these through a second macro.
        major, minor = (macros[f"NV_TENSORRT_{part}"] for part in ("MAJOR", "MINOR"))
        return Headers(folder.resolve(), int(macros.get(major, major)), int(macros.get(minor, minor)))
    except (OSError, KeyError, ValueError):
        return None


def _images_header() -> str:
    """Cubins, since a driver refuses PTX newer than itself, and PTX for GPUs newer than this NVRTC."""
    supported = architectures()
    targets = {f"kSm{each}": f"sm_{each}" for each in supported} | {"kPtx": f"compute_{supported[0]}"}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        images = dict(zip(targets, pool.map(compile_kernel, targets.values()), strict=True))
    major, minor = checked(nvrtc().nvrtcVersion())
    lines = [
        "// barrier.cu, compiled. Written by `fusionsplit plugin build`.",
        "#pragma once",
        f'#define FUSIONSPLIT_NVRTC "NVRTC {major}.{minor}"',
        "namespace fusionsplit {",
    ]
    for name, image in images.items():
        lines.append(f"alignas(16) unsigned char const {name}[] = {{")
        lines += [",".join(map(str, image[start : start + 32])) + "," for start in range(0, len(image), 32)]
        lines.append("};")
    lines.append("struct Cubin { int architecture; unsigned char const* code; };")
    lines.append(f"Cubin const kCubins[] = {{{', '.join(f'{{{each}, kSm{each}}}' for each in supported)}}};")
    return "\n".join([*lines, "}  // namespace fusionsplit", ""])
