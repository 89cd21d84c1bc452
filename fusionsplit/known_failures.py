"""The table of known failures. docs/troubleshooting.md has an entry for each row."""

from dataclasses import dataclass
from typing import Literal

from fusionsplit.verdict import Step


@dataclass(frozen=True)
class Diagnosis:
    name: str
    cause: str
    advice: str
    barrier_helps: Literal["confirmed", "likely", "maybe", "no"]


@dataclass(frozen=True)
class Row:
    diagnosis: Diagnosis
    #: Any of these in a line selects the row. Case is ignored, and * stands for any text.
    texts: tuple[str, ...]
    #: A row that rules barriers out is believed only at these steps, or when the step is unknown.
    steps: tuple[Step, ...] = ()
    #: A vague row counts only when no other matches.
    vague: bool = False


_SEARCH = "`fusionsplit auto` searches for a barrier that stops the fusion."
_SEARCH_OR_REPORT = (
    f"{_SEARCH} If there is none, try another TensorRT release, and let `fusionsplit reduce` "
    "make a small model for a bug report."
)

HEALTHY_ADVICE = (
    "If your program still fails, look at the calling code: give each profile its own execution context and "
    "select the profile before setting shapes; with user-managed device memory, make it large enough and "
    "keep it alive and unshared until the stream is done; destroy contexts, then the engine, then the "
    "runtime; and keep the logger alive longer than all of them."
)
OVERFLOW = Diagnosis(
    "FP16 overflow",
    "The FP16 engine is wrong where the FP32 engine is right. Usually a value passes 65504, the largest that "
    "FP16 holds, or is rounded away. That is arithmetic, not a wrong fusion.",
    "Keep the layers concerned (often a normalisation, Pow, Exp or a sum) in FP32 with --config-script, "
    "use --bf16, or drop --fp16.",
    "no",
)
MISMATCH = Diagnosis(
    "Silent mismatch",
    "The engine runs with no error, but its outputs differ from the reference: a fused kernel computes "
    "something else than its layers do.",
    f"{_SEARCH} If only FP16 is wrong, compare with an FP32 build first: it may be overflow.",
    "confirmed",
)
OUT_OF_MEMORY = Diagnosis(
    "Out of memory",
    "TensorRT ran out of GPU memory or workspace. It may then report that a layer has no implementation.",
    "Free GPU memory, raise the workspace (--memPoolSize=workspace:8G) or lower the max shapes. "
    "A barrier rarely helps.",
    "maybe",
)
UNSUPPORTED_OP = Diagnosis(
    "Unsupported operator or missing plugin",
    "The parser does not know an operator, and no loaded plugin has its name.",
    "Load the plugin's library with --staticPlugins; for FusionBarrier, that is the library in the patched "
    "folder. Otherwise replace the operator in the export, or use a newer TensorRT.",
    "no",
)
UNTELLING = Diagnosis(
    "A follow-up error",
    "This message only reports that something failed earlier.",
    "Read the line before it. If there is none, run again with a verbose log.",
    "maybe",
)
PARSE_FAILURE = Diagnosis(
    "Parse failure",
    "The parser rejected a node, often because it cannot work out a size that the node needs.",
    "`fusionsplit auto` tries a split before the node, which can make that size known. Folding constants in "
    "the export may help too.",
    "maybe",
)
RUN_FAILURE = Diagnosis(
    "Failure at run time",
    "A kernel failed or touched memory that is not its own. When that happens only off the opt shape, or "
    "only on one kind of GPU, a fusion mishandles dynamic shapes.",
    "Run `fusionsplit auto` on the GPU that fails, with the failing shape as --shapes. If no barrier helps, "
    "use static profiles (min = opt = max), one for each shape that you need.",
    "maybe",
)
NO_IMPLEMENTATION = "Could not find any implementation for node"

#: Within a line, the first row that matches wins.
TABLE = (
    Row(
        Diagnosis(
            "Host memory of a fused region, with several profiles",
            "The engine builds, but with several profiles a Myelin region needs more host memory than was "
            "set aside for it, so no execution context can be created.",
            f"{_SEARCH} Give it all your profiles. Otherwise build one engine per profile.",
            "confirmed",
        ),
        ("totalSharedPerRunnerHost",),
    ),
    Row(
        Diagnosis(
            "Missing offset at context creation",
            "The engine's memory plan has no place for a tensor of a fused region.",
            f"{_SEARCH} Give it all your profiles. Otherwise build one engine per profile.",
            "likely",
        ),
        ("missing offset in id2offset",),
    ),
    Row(
        Diagnosis(
            "Region assertion with several profiles",
            "The builder's memory planning fails when it has more than one profile.",
            "Build one engine per profile, which works, or let `fusionsplit auto` look for a barrier. "
            "TensorRT 7 is reached through --check.",
            "maybe",
        ),
        ("should not be an nvm/input/output region",),
    ),
    Row(
        OUT_OF_MEMORY,
        ("CUDA error 2", "out of memory", "OutOfMemory", "insufficient memory", "insufficient workspace"),
    ),
    Row(
        Diagnosis(
            "No kernel for a Myelin region",
            "Myelin fused many layers into one region and then could not compile it.",
            _SEARCH_OR_REPORT,
            "likely",
        ),
        (f"{NO_IMPLEMENTATION} {{ForeignNode[", f"{NO_IMPLEMENTATION}*ForeignNode"),
    ),
    Row(
        Diagnosis(
            "No kernel for fused layers",
            "TensorRT fused layers, such as a convolution and the pointwise layers after it, and has no "
            "kernel for the combination.",
            _SEARCH_OR_REPORT,
            "confirmed",
        ),
        tuple(f"{NO_IMPLEMENTATION}*{fused}" for fused in ("PWN(", " + ", " || ")),
    ),
    Row(
        Diagnosis(
            "No kernel for one layer",
            "TensorRT has no kernel for this one layer with these types and shapes. Nothing is fused.",
            "Raise the workspace, turn tactic sources back on, lower the max shapes, or change the layer's "
            "precision or form in the export.",
            "no",
        ),
        (NO_IMPLEMENTATION,),
        steps=("build",),
    ),
    Row(
        Diagnosis(
            "Attention with no dedicated kernel",
            "TensorRT has no fused kernel for an Attention operator with these types and shapes, and may "
            "not take it apart.",
            "Export the attention in FP16 or BF16, or as MatMul and Softmax (an opset below 23). A barrier "
            "cannot go inside one operator.",
            "maybe",
        ),
        ("Attention operation was not supported by",),
    ),
    Row(
        Diagnosis(
            "Myelin assertion",
            "An internal check of Myelin, TensorRT's fusion compiler, failed on a combination of layers.",
            _SEARCH_OR_REPORT,
            "likely",
        ),
        (
            "MyelinCheckException",
            "CHECK(*) failed",
            "CHECK_*(*) failed",
            "fc1_ && fc2_ && softmax_",
            "desired_so.size()",
            "residual->extent",
            "FC inner dimension mismatch",
            "No nesting relationship",
        ),
    ),
    Row(
        Diagnosis(
            "A plugin cannot carry this type",
            "A plugin or layer sits on a tensor whose type or format it cannot take, such as bool or uint8. "
            "If it is a barrier, the barrier itself is at fault.",
            "Move the barrier to a float tensor nearby, or use --kind output or --kind split.",
            "maybe",
        ),
        ("requires bool or uint8 I/O", "could not find any supported formats"),
    ),
    Row(
        Diagnosis(
            "A size is baked into the export",
            "The model itself cannot take a shape of the profile, usually because a Reshape holds a size "
            "from the time of export. onnxruntime fails at that shape too.",
            "Export again with that dimension dynamic, or narrow the profile to shapes that the model takes.",
            "no",
        ),
        ("violate shape constraints", "reshape would change volume"),
        steps=("build",),
    ),
    Row(
        Diagnosis(
            "A shape outside the profile",
            "An input's shape lies outside the min and max of the selected profile.",
            "Widen the profile, or select the profile that holds the shape before setting it.",
            "no",
        ),
        ("exceed min ~ max range", "does not satisfy any optimization profiles"),
        steps=("run",),
    ),
    Row(
        RUN_FAILURE,
        (
            *(f"{words} {code}" for words in ("CUDA error", "cudaError") for code in (700, 717)),
            "illegal memory access",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "CUDA_ERROR_INVALID_ADDRESS_SPACE",
            "shapeChangeHelper",
        ),
    ),
    Row(
        Diagnosis(
            "Contexts and profiles in the calling code",
            "Two contexts use one profile, or a context runs before all its input shapes are set.",
            "Give each context its own profile, select it first, and then set the shape of every input.",
            "no",
        ),
        ("has been chosen by another IExecutionContext", "Called without resolved dynamic shapes"),
        steps=("context", "run"),
    ),
    Row(
        Diagnosis(
            "Device memory or a context is reused",
            "The calling code changed a context's device memory while its fused graph was loaded, or used "
            "one context from two threads.",
            "Set the device memory once for each context, before its first run, and give each thread its "
            "own context. Keep the logger alive longer than every TensorRT object.",
            "no",
        ),
        ("already loaded binary graph",),
        steps=("context", "run"),
    ),
    Row(
        Diagnosis(
            "Teardown order",
            "An object was destroyed while another still used it, or after CUDA had shut down.",
            "Destroy the contexts, then the engine, then the runtime, in that order and before the process "
            "exits. Keep the logger until last.",
            "no",
        ),
        ("destroying stream", "mEngineCounter.use_count()", "mIsAllDimensionsStatic"),
        steps=("teardown",),
    ),
    Row(
        Diagnosis(
            "Wrong engine file or release",
            "The file is not an engine, is cut short, or was built by another TensorRT release.",
            "Build the engine again with the TensorRT that loads it, and read and write it in binary mode.",
            "no",
        ),
        ("MAGIC_TAG", "Version tag does not match"),
        steps=("deserialize",),
    ),
    Row(
        Diagnosis(
            "Corrupt model file",
            "The file is not a whole ONNX model: it is cut short, a Git LFS pointer, or something else.",
            "Export or copy it again. `fusionsplit inspect MODEL` says what is wrong with the file.",
            "no",
        ),
        ("Failed to parse ONNX model from file", "Protobuf parsing failed", "MODEL_DESERIALIZE_FAILED"),
        steps=("parse",),
    ),
    Row(UNSUPPORTED_OP, ("Plugin not found", "could not find plugin"), steps=("parse",)),
    # The parser also says this before it finds a plugin.
    Row(UNSUPPORTED_OP, ("No importer registered",), steps=("parse",), vague=True),
    Row(RUN_FAILURE, ("enqueue failed",), vague=True),
    Row(
        Diagnosis(
            "Error in setDeviceMemory",
            "A context with user-managed memory was given a buffer that is too small or misaligned, or a new "
            "one between runs.",
            "Set one buffer of the engine's device memory size for each context. `fusionsplit check` runs "
            "that way too: if it passes, the fault is in the calling code.",
            "maybe",
        ),
        ("Error*setDeviceMemory", "setDeviceMemory*Error"),
        vague=True,
    ),
    Row(PARSE_FAILURE, ("While parsing node number", "INVALID_NODE", "UNSUPPORTED_NODE"), vague=True),
    Row(MISMATCH, ("Difference exceeds tolerance", "Mismatched outputs"), vague=True),
    Row(
        Diagnosis(
            "NaN in the outputs",
            "If only FP16 gives NaN, it is usually overflow. If FP32 does too and onnxruntime does not, a "
            "fusion is wrong.",
            "`fusionsplit auto --fp16` compares with an FP32 build and tells the two apart.",
            "maybe",
        ),
        ("NaN Detected", "NaNs were encountered"),
    ),
    Row(
        Diagnosis(
            "Crash",
            "TensorRT crashed the process. In a build that is usually a fault in one fusion.",
            f"{_SEARCH} If the model is healthy, check that your logger outlives every TensorRT object.",
            "maybe",
        ),
        ("crashed:", "Segmentation fault", "SIGSEGV"),
        vague=True,
    ),
    Row(
        Diagnosis(
            "Hang",
            "TensorRT gave no answer in time. Either a fusion never finishes, or the build is just slow.",
            "If the model is large, raise --timeout. Otherwise `fusionsplit auto` treats it as any failure.",
            "maybe",
        ),
        ("hung: no answer",),
        vague=True,
    ),
    Row(
        UNTELLING,
        (
            "No Myelin Error exists",
            "engine != nullptr",
            "Engine could not be created from network",
            "Engine set up failed",
        ),
        vague=True,
    ),
    Row(
        Diagnosis(
            "Myelin error",
            "Myelin, TensorRT's fusion compiler, reported an error on a fused region.",
            _SEARCH_OR_REPORT,
            "likely",
        ),
        ("Error Code 1: Myelin", "Myelin Error"),
        vague=True,
    ),
)
