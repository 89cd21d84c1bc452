import json
import random
import re
import shlex
import subprocess
import sys

import click
import onnx
import pytest
from helpers import ROOT, cli

from fusionsplit.cli.options import ShapesCommand, run_shape_option, settings_options, shape_options
from fusionsplit.errors import BadInput
from fusionsplit.flags import format_settings
from fusionsplit.profiles import ShapeRange
from fusionsplit.settings import Settings
from fusionsplit.shapes.syntax import BOUNDS, as_profiles, format_flags, parse_profiles, parse_shapes


@click.command(cls=ShapesCommand)
@click.argument("model")
@click.option("--check")
@shape_options
@run_shape_option
@settings_options
def command(**received):
    return received


def receive(line):
    return command.main(shlex.split(line) if isinstance(line, str) else line, standalone_mode=False)


@pytest.mark.parametrize(
    "text",
    [
        "in:0:1x3x8,b:2",
        "'in:0':1x3x8,'b':2",
        "\\'in:0\\':1X3X8, b:2",
        '"in:0":1 x 3 x 8 , b : 2,',
        "'in:0:1x3x8,b:2'",
        "\u2018in:0\u2019:1\u00d73\u00d78,b:2\r\n",
        "in:0:[1,3,8] b:[2]",
        "'in:0:[1, 3, 8]' 'b:[2,]'",
        "trt_profile_min_shapes=in:0:1x3x8,b:2",
        "'trt_profile_min_shapes': 'in:0:1x3x8,b:2',",
    ],
)
def test_spellings_of_one_value(text):
    assert parse_shapes(text) == [{"in:0": (1, 3, 8), "b": (2,)}]


def test_scalars_and_odd_names():
    assert parse_shapes("a:scalar,b:[],my input:4,'c,d':-1x2 x1:3") == [
        {"a": (), "b": (), "my input": (4,), "c,d": (-1, 2), "x1": (3,)}
    ]


def spell(profiles, rng):
    """The same profiles as each tool would be given them."""

    def trtexec(profile, bound):
        shapes = {name: getattr(each, bound) for name, each in profile.items()}
        quote, times = rng.choice(["", "'"]), rng.choice("xX")
        return rng.choice([",", ", "]).join(
            f"{quote}{name}{quote}:{times.join(map(str, shape)) or 'scalar'}"
            for name, shape in shapes.items()
        )

    numbered = [
        [f"--profile={number}", *(f"--{b}Shapes={trtexec(each, b)}" for b in rng.sample(BOUNDS, 3))]
        for number, each in enumerate(profiles)
    ]
    polygraphy = [
        [f"--trt-{b}-shapes", *(f"{name}:{list(getattr(shapes, b))}" for name, shapes in each.items())]
        for each in profiles
        for b in BOUNDS
    ]
    provider = {b: ",".join(trtexec(each, b) for each in profiles) for b in BOUNDS}
    repeated = [f"--{b}Shapes={trtexec(each, b)}" for each in profiles for b in BOUNDS]
    yield repeated
    yield " ".join(repeated).split()
    yield [word for group in rng.sample(numbered, len(numbered)) for word in group]
    yield [word for group in polygraphy for word in group]
    yield " ".join(word for group in polygraphy for word in group).split()
    yield [word for b in BOUNDS for word in (f"--{b}Shapes", provider[b])]
    yield [f"trt_profile_{b}_shapes={provider[b]}" for b in BOUNDS]
    yield shlex.split(format_flags(profiles))


@pytest.mark.parametrize("seed", range(40))
def test_every_form_gives_the_same_profiles(seed):
    rng = random.Random(seed)
    names = rng.sample(
        ["x", "in:0", "past.0.key", "onnx::Add_1", "a/b", "17", "x1", "*", "t[0]"], rng.randint(1, 4)
    )
    ranks = {name: rng.randint(0, 4) for name in names}
    profiles = [
        {
            name: ShapeRange(*(tuple(rng.randint(0, 300) for _ in range(rank)) for _ in BOUNDS))
            for name, rank in ranks.items()
        }
        for _ in range(rng.randint(1, 3))
    ]
    for words in spell(profiles, rng):
        for line in (["m.onnx", *words], [*words, r"C:\models\m.onnx"]):
            assert receive(line)["profiles"] == profiles, line


def test_the_parser_raises_only_its_own_error():
    rng = random.Random(0)
    pieces = [*"ab*:,xX[]'\"\\ -.\n\u00b2\0", "1", "32", "9" * 5000, "scalar", "a:1x2", "a:1,b:2", ":[1,2]"]
    outcomes = set()
    for _ in range(3000):
        flags = [
            (rng.choice([*BOUNDS, "opt", "profile"]), "".join(rng.choices(pieces, k=rng.randint(0, 5))))
            for _ in range(rng.randint(1, 3))
        ]
        try:
            outcomes.add(type(parse_profiles(flags)))
        except BadInput:
            outcomes.add(BadInput)
    assert outcomes == {list, BadInput}


@pytest.mark.parametrize(
    "data", [3, "x", [3], [{"x": 3}], [{"x": [[1], [2]]}], [{"x": [1, 2, 3]}], [{"x": [[1.5], [2], [True]]}]]
)
def test_plain_data_of_the_wrong_form(data):
    with pytest.raises(BadInput):
        as_profiles(data)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--minShapes=x:1 --maxShapes=x:4", "no opt shape for 'x'"),
        ("--minShapes=x:1 --optShapes=x:4", "lacks --maxShapes"),
        ("--optShapes=x:1,3,8", "Cannot read a shape at '3,8'"),
        ("--optShapes=x:Nx3", "whole numbers"),
        ("--optShapes=1x3", "NAME:1x3x8"),
        ("--optShapes=a:1,b:1,a:2", "2 for 'a', 1 for 'b'"),
        ("--optShapes=x:1 --minShapes=x:1 --optShapes=x:2 --maxShapes=x:4", "1 min, 2 opt, 1 max"),
        ("--optShapes=x:1 --profile=1 --optShapes=x:2", "before the first --profile"),
        ("--profile=1 --optShapes=x:2", "--profile=0 has no shapes"),
        ("--profile=0 --optShapes=x:2 --profile=0", "given twice"),
        ("--profile=0 --optShapes=x:2,x:3", "repeats"),
        ("--profile=p.json", "use --profiles"),
        ("--optShapes=trt_profile_min_shapes=x:1", "onnxruntime's min shapes"),
        ("--optShapes --fp16", "needs a value"),
        ("--optShapes=x:1 --profiles=p.json", "not both"),
        ("--profiles=missing.json", "Cannot read missing.json"),
        ("--sparsity=enable", "--sparsity is not supported.*--config-script"),
        ("--useDLACore=0", "--useDLACore is not supported"),
        ("--memPoolSize=work:1", "The pools are workspace"),
        ("--memPoolSize=workspace:lots", "Cannot read the size"),
        ("--memPoolSize=workspace:1 --workspace=2", "different workspace sizes"),
        ("--tacticSources=CUDNN", r"\+NAME or -NAME"),
        ("--tacticSources=+CUDNN,-cudnn", "both on and off"),
        ("--stronglyTyped --fp16", "own types"),
        (f"--calib={shlex.quote(__file__)}", "without --int8"),
    ],
)
def test_refusals_name_the_cause(flags, cause):
    with pytest.raises(BadInput, match=cause):
        receive(f"m.onnx {flags}")


def test_opt_alone_is_a_static_profile():
    assert receive("m --optShapes=x:2x4")["profiles"] == [{"x": ((2, 4),) * 3}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("whole_report", [False, True])
def test_profiles_file(tmp_path, encoding, whole_report):
    profiles = [{"\u00e9": [[1], [2], [4]]}]
    text = json.dumps(
        {"format": 1, "profiles": profiles} if whole_report else profiles, ensure_ascii=False, indent=1
    )
    (tmp_path / "p.json").write_text(text, encoding=encoding, newline="\r\n")
    assert receive(["m", "--profiles", str(tmp_path / "p.json")])["profiles"] == [
        {"\u00e9": ((1,), (2,), (4,))}
    ]


def test_a_pasted_trtexec_command(capsys):
    received = receive(
        "/usr/src/tensorrt/bin/trtexec --onnx=m.onnx --saveEngine=m.plan --verbose --fp16 --noTF32 "
        "--shapes=x:1x4 --shapes x:[2,4] --iterations=10 --tacticSources -cudnn,+cublasLt --workspace=512"
    )
    assert received["model"] == "m.onnx"
    assert received["shapes"] == [{"x": (1, 4)}, {"x": (2, 4)}]
    assert received["settings"] == Settings(
        fp16=True,
        tf32=False,
        memory_pools={"WORKSPACE": 512 << 20},
        tactic_sources={"CUDNN": False, "CUBLAS_LT": True},
    )
    assert "--saveEngine, --verbose, --iterations" in capsys.readouterr().err


def test_the_value_of_another_option_is_left_alone():
    assert receive("m --check --sparsity=enable")["check"] == "--sparsity=enable"


def test_a_misspelt_flag_is_an_error():
    with pytest.raises(click.NoSuchOption):
        receive("m --minshapes=x:1")


def test_settings_survive_being_written_as_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a b").touch()
    settings = receive(
        "m --best --bf16 --builderOptimizationLevel=0 --memPoolSize=workspace:2G,tacticSharedMem:48KiB "
        "--tacticSources=-CUDNN --plugins 'a b' --calib 'a b' --config-script 'a b'"
    )["settings"]
    assert settings.memory_pools == {"WORKSPACE": 2 << 30, "TACTIC_SHARED_MEMORY": 48 << 10}
    assert settings.static_plugins == (str((tmp_path / "a b").resolve()),)
    assert receive(f"m {format_settings(settings)}")["settings"] == settings
    assert format_settings(Settings()) == ""


def test_options_import_nothing_heavy():
    code = "import sys, fusionsplit.cli.options; sys.exit(bool({'numpy', 'onnx'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


DOCS = (ROOT / "docs/shapes.md").read_text(encoding="utf-8")
DOCUMENTED = re.findall(r"\| `(.*x:.*)` \|", DOCS)
DOCUMENTED_PROFILES = json.loads(re.search(r"```json\n(.*)\n", DOCS)[1])


def test_the_forms_in_the_docs_agree():
    assert [receive(f"m {form}")["profiles"] for form in DOCUMENTED] == [as_profiles(DOCUMENTED_PROFILES)] * 5


@pytest.mark.rtx
@pytest.mark.parametrize("form", DOCUMENTED)
def test_check_reports_the_same_profiles_for_every_form(tmp_path, form):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    result = cli("check", tmp_path / "m.onnx", *form.split(), "--build-only", "--json")
    assert json.loads(result.stdout)["profiles"] == DOCUMENTED_PROFILES
