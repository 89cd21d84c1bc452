"""DEPLOY.md and triton/: the lines that put one repair into each serving stack.

Names from a model appear only inside code blocks, quoted for the block's language. Commands write beside the
folder, never into it, so that it stays as it was proved.
"""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from fusionsplit.flags import format_settings
from fusionsplit.native import LIBRARY_NAME
from fusionsplit.profiles import Profile, ShapeRange
from fusionsplit.report import triton
from fusionsplit.report.schema import Report
from fusionsplit.report.stage_io import Port, StageIO, read_stages, release_of
from fusionsplit.report.triton import c_string
from fusionsplit.shapes.syntax import format_flags, format_shape

FILE_NAME = "DEPLOY.md"
ENGINES = "../engines"
TRTEXEC = "../trtexec"
REPOSITORY = "../model_repository"

_EVIDENCE = {
    "run": "These files were built and run",
    "build": "These files were only built, never run: run `fusionsplit check .` on a GPU",
    "command": "These files passed your `--check` command",
    None: "These files are unverified: run `fusionsplit check .` first",
}


@dataclass(frozen=True)
class Repair:
    report: Report
    stages: list[StageIO]

    @property
    def library(self) -> str | None:
        if not any(stage.has_plugin for stage in self.stages):
            return None
        return f"./{self.report.plugin_library}" if self.report.plugin_library else f"../{LIBRARY_NAME}"

    @property
    def libraries(self) -> list[str]:
        return [*self.report.settings.static_plugins, *filter(None, [self.library])]

    @property
    def on_rtx(self) -> bool:
        return "RTX" in str(self.report.environment.get("tensorrt"))

    def names_hold(self, characters: str) -> bool:
        """Whether the name of a dynamic input holds one of the characters."""
        names = (name for stage in self.stages for profile in stage.profiles for name in profile)
        return any(set(name) & set(characters) for name in names)


def write_deploy_files(report: Report, folder: Path) -> None:
    """Add the files to a folder that holds the stages. A report without stages gets none."""
    if not report.stages:
        return
    repair = Repair(report, read_stages(report, folder))
    (folder / FILE_NAME).write_text(_page(repair), encoding="utf-8")
    for name, text in triton.configs(report, repair.stages).items():
        (folder / "triton" / name).mkdir(parents=True, exist_ok=True)
        (folder / "triton" / name / "config.pbtxt").write_text(text, encoding="utf-8")


def deploy_markdown(report: Report, folder: Path) -> str:
    """The text of DEPLOY.md, for the stages in `folder`; empty when there are none."""
    return _page(Repair(report, read_stages(report, folder))) if report.stages else ""


def _page(repair: Repair) -> str:
    sections = (_overview, _engines, _python, _trtexec, _cpp, _onnxruntime, _triton)
    return "\n\n".join(part for section in sections for part in section(repair)) + "\n"


def _code(language: str, lines: list[str]) -> str:
    text = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _overview(repair: Repair) -> list[str]:
    report = repair.report
    lines = [
        f"{key}: {report.environment[key]!a}" for key in ("tensorrt", "gpu") if report.environment.get(key)
    ]
    for stage in repair.stages:
        lines.append(f"{stage.model!a}: {_names(stage.inputs)} -> {_names(stage.outputs)}")
        for index, profile in enumerate(stage.profiles):
            ranges = (f"{name!a} {' / '.join(map(format_shape, each))}" for name, each in profile.items())
            lines.append(f"  profile {index} (min / opt / max): {', '.join(ranges)}")
    parts = [
        "# Deploying this model",
        f"{_EVIDENCE[report.verified]}. Another TensorRT release, GPU or builder setting needs its own "
        "check. Run the commands below in this folder; they are quoted for a POSIX shell.",
        _code("text", lines),
    ]
    if len(repair.stages) > 1:
        parts.append("Run the stages in this order, all on the same profile. They connect by tensor name.")
    if any(not stage.profiles and any(port.dynamic for port in stage.inputs) for stage in repair.stages):
        parts.append(
            "No shapes were given, so the lines below lack the profiles that the dynamic inputs need."
        )
    if report.settings.config_script:
        parts.append("The builder was set up by your `--config-script`, which only `fusionsplit build` runs.")
    return parts


def _names(ports: list[Port]) -> str:
    return ", ".join(ascii(port.name) for port in ports)


def _engines(repair: Repair) -> list[str]:
    text = "This builds the engines with the repair's profiles and settings, and probes them."
    lines = [f"fusionsplit build . -o {ENGINES}"]
    if repair.library and not repair.report.plugin_library:
        text += (
            " Outside Python the plugin is a native library, which has not been tried with this model yet."
        )
        lines.insert(0, f"fusionsplit plugin build -o {repair.library}")
    return ["## Engines", text, _code("sh", lines)]


def _python(repair: Repair) -> list[str]:
    report = repair.report
    feeds = ", ".join(f"{name!a}: ..." for name in report.inputs)
    folder = "." if all(stage.engine for stage in report.stages) else ENGINES
    lines = ["from fusionsplit import Runtime", "", f"with Runtime({folder!a}) as model:"]
    lines.append(f"    outputs = model({{{feeds}}})  # numpy arrays in; out come {report.outputs!a}")
    parts = ["## Python", _code("python", lines)]
    if repair.library:
        load = ["import ctypes", "import tensorrt", "", f"ctypes.CDLL({repair.library!a})"]
        if report.plugin == "python":
            load = ["import fusionsplit", "", "fusionsplit.register_plugin()"]
        parts += ["In your own TensorRT code, before parsing or deserialising:", _code("python", load)]
    return parts


def _trtexec(repair: Repair) -> list[str]:
    report = repair.report
    release = release_of(report) or (10, 0)
    if release[0] < 10 and any(len(stage.profiles) > 1 for stage in repair.stages):
        return ["## trtexec", "trtexec 8 cannot build several profiles: use `fusionsplit build`."]
    if repair.names_hold(",'"):
        return ["## trtexec", "trtexec cannot name an input with a comma or quote: use `fusionsplit build`."]
    lines = [f"mkdir -p {TRTEXEC}"]
    # 8.5 knows only the older flag.
    plugins = "--plugins" if release < (8, 6) else "--staticPlugins"
    shared = [f"{plugins}={shlex.quote(each)}" for each in repair.libraries]
    shared.append(format_settings(replace(report.settings, static_plugins=(), config_script=None)))
    if report.timing_cache:
        lines.append(shlex.join(["cp", f"./{report.timing_cache}", f"{TRTEXEC}/timing.cache"]))
        shared.append(f"--timingCacheFile={TRTEXEC}/timing.cache")
    for stage in repair.stages:
        files = [f"--onnx={stage.model}", f"--saveEngine={TRTEXEC}/{stage.engine}"]
        program = shlex.join(["tensorrt_rtx" if repair.on_rtx else "trtexec", *files])
        lines.append(" \\\n  ".join(filter(None, [program, *shared, format_flags(stage.profiles)])))
    return ["## trtexec", _code("sh", lines)]


def _cpp(repair: Repair) -> list[str]:
    lines = [
        f"dlopen({c_string(each)}, RTLD_NOW);  // first; LoadLibraryA on Windows" for each in repair.libraries
    ]
    makers: dict[str, str] = {}
    needed = {*repair.report.outputs, *(port.name for stage in repair.stages for port in stage.inputs)}
    for index, stage in enumerate(repair.stages):
        context, engine = f"context{index + 1}", c_string(f"{ENGINES}/{stage.engine}")
        lines += [
            "",
            f"auto* {context} = deserialize({engine})->createExecutionContext();",
        ]
        if len(stage.profiles) > 1:
            lines.append(
                f"{context}->setOptimizationProfileAsync(0, stream);  // 0 to {len(stage.profiles) - 1}"
            )
        for port in stage.inputs:
            if port.dynamic and not port.holds_shape:
                shape = _cpp_shape(port, stage, makers)
                lines.append(f"{context}->setInputShape({c_string(port.name)}, {shape});")
        for port in stage.inputs + stage.outputs:
            name = c_string(port.name)
            address, remark = f"device({name})", ""
            if port.holds_shape:
                address, remark = f"host({name})", "  // a shape tensor: its values, in host memory by now"
            elif port.name not in needed:
                remark = "  // a barrier: bind it, never read it"
            lines.append(f"{context}->setTensorAddress({name}, {address});{remark}")
        lines.append(f"{context}->enqueueV3(stream);")
        makers |= dict.fromkeys((port.name for port in stage.outputs), context)
    return [
        "## C++",
        "`deserialize` stands for your `deserializeCudaEngine`, and `device` for your buffer of a name. "
        "Check each call's result.",
        _code("cpp", lines if lines[0] else lines[1:]),
    ]


def _cpp_shape(port: Port, stage: StageIO, makers: dict[str, str]) -> str:
    if port.name in makers:
        return f"{makers[port.name]}->getTensorShape({c_string(port.name)})"
    if not stage.profiles or port.name not in stage.profiles[0]:
        return "shape"
    opt = stage.profiles[0][port.name].opt
    return f"nvinfer1::Dims{{{len(opt)}, {{{', '.join(map(str, opt))}}}}}"


def _onnxruntime(repair: Repair) -> list[str]:
    settings = repair.report.settings
    options = {
        "trt_extra_plugin_lib_paths": ";".join(repair.libraries) or None,
        "trt_fp16_enable": settings.fp16 or None,
        "trt_bf16_enable": settings.bf16 or None,
        "trt_int8_enable": settings.int8 or None,
        "trt_builder_optimization_level": settings.optimization_level,
        "trt_max_workspace_size": settings.memory_pools.get("WORKSPACE"),
    }
    if settings.calib:
        options |= {
            "trt_int8_calibration_table_name": settings.calib,
            "trt_int8_use_native_calibration_table": True,
        }
    can_name = not repair.names_hold(",:")
    lines = ["import onnxruntime", "", "stages = {"]
    for stage in repair.stages:
        chosen = options | (_provider_shapes(stage.profiles) if can_name else {})
        lines.append(f"    {stage.model!a}: {{")
        lines += [f"        {key!a}: {value!a}," for key, value in chosen.items() if value is not None]
        lines.append("    },")
    lines += [
        "}",
        "sessions = [",
        "    onnxruntime.InferenceSession(model, providers=[('TensorrtExecutionProvider', options)])",
        "    for model, options in stages.items()",
        "]",
        "",
        "def run(inputs):",
        "    tensors = dict(inputs)",
        "    for session in sessions:",
        "        feeds = {each.name: tensors[each.name] for each in session.get_inputs()}",
        "        results = session.run(None, feeds)",
        "        tensors.update(zip((each.name for each in session.get_outputs()), results))",
        f"    return {{name: tensors[name] for name in {repair.report.outputs!a}}}",
    ]
    remarks = [
        "The provider rewrites the graph before TensorRT sees it, so check the results there. Clear its "
        "engine cache first: it may take this model for the original."
    ]
    if repair.library:
        remarks.append(
            "Before onnxruntime 1.22 the library must be built with `--interface v2`. With TensorRT 8 "
            "the provider rejects plugin nodes: repair with `--kind output --kind split` instead."
        )
    if any(len(stage.profiles) > 1 for stage in repair.stages):
        remarks.append("It is reported to stay on the first profile, so only that one is given here.")
    if not can_name:
        remarks.append(
            "Its profile options cannot name an input with a comma or colon, so they are left out."
        )
    return ["## onnxruntime's TensorRT provider", " ".join(remarks), _code("python", lines)]


def _provider_shapes(profiles: list[Profile]) -> dict[str, str]:
    return {
        f"trt_profile_{bound}_shapes": ",".join(
            f"{name}:{format_shape(getattr(ranges, bound))}" for name, ranges in profile.items()
        )
        for profile in profiles[:1]
        for bound in ShapeRange._fields
    }


def _triton(repair: Repair) -> list[str]:
    lines = [f"mkdir -p {REPOSITORY}/{triton.MODEL}/1", f"cp -r triton/. {REPOSITORY}"]
    for name, stage in zip(triton.model_names(repair.stages), repair.stages, strict=True):
        lines.append(
            shlex.join(["install", "-D", f"{ENGINES}/{stage.engine}", f"{REPOSITORY}/{name}/1/model.plan"])
        )
    plugins = [f"--backend-config=tensorrt,plugins={';'.join(repair.libraries)}"] if repair.libraries else []
    lines.append(shlex.join(["tritonserver", f"--model-repository={REPOSITORY}", *plugins]))
    joined = ", an ensemble of the stages," if len(repair.stages) > 1 else ""
    text = f"Clients call `{triton.MODEL}`{joined} and ask for the original outputs. "
    text += "Build the engines with the TensorRT of Triton's own container."
    if release_of(repair.report) is None:
        text += " The configs give the types of TensorRT 10 and 11; with 8, TYPE_INT64 becomes TYPE_INT32."
    parts = ["## Triton", text, _code("sh", lines)]
    if names := triton.inexpressible(repair.stages):
        parts.append(
            "First correct these in `triton/`. Each has an unknown rank or type, or is a scalar, which "
            "Triton takes only once the model reshapes it to one element:"
        )
        parts.append(_code("text", list(map(ascii, names))))
    return parts
