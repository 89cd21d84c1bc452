"""The shape and builder options that several commands share. Such commands are a `ShapesCommand`."""

import functools
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fusionsplit import flags
from fusionsplit.cli.trtexec import describe_ignored
from fusionsplit.errors import BadInput
from fusionsplit.settings import Settings
from fusionsplit.shapes import syntax

Command = Callable[..., Any]

#: Every spelling of a flag that takes shapes, and what it gives.
SHAPE_FLAGS = {
    **{f"--{bound}Shapes": bound for bound in syntax.BOUNDS},
    **{f"--trt-{bound}-shapes": bound for bound in syntax.BOUNDS},
    **{f"--trt_profile_{bound}_shapes": bound for bound in syntax.BOUNDS},
    "--profile": "profile",
    "--shapes": "shapes",
    "--input-shapes": "shapes",
}
_GIVEN = "fusionsplit.shape_flags"
_MORE_SHAPES = re.compile(r"""[^-].*:(?:$|\[|-?\d|scalar).*|[\d\sxX,\[\]'"]+""", re.DOTALL)


class ShapesCommand(click.Command):
    """Takes a pasted command line.

    click keeps no order between options, which `--profile=N` needs, and gives an option just one word, where
    Polygraphy takes several. So shape flags are read here; their click options serve only the help.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            flag: each
            for each in self.get_params(ctx)
            if isinstance(each, click.Option)
            for flag in each.opts + each.secondary_opts
        }
        given = ctx.meta[_GIVEN] = []
        words, kept, ignored = deque(args), [], []
        while words and words[0] != "--":
            word = words.popleft()
            if key := syntax.PROVIDER_KEY.match(word):
                word = f"--{key[1].lower()}Shapes={word[key.end() :]}"
            flag, equals, value = word.partition("=")
            role = SHAPE_FLAGS.get(flag)
            if role and ("--shapes" if role == "shapes" else "--profile") in options:
                given.append((role, _take_value(flag, value, words)))
            elif flag in options:
                takes_next = words and not (equals or options[flag].is_flag or options[flag].count)
                kept += [word, words.popleft()] if takes_next else [word]
            elif flag == "--onnx":
                kept += [value] if value else []
            elif flag.startswith("--") and (description := describe_ignored(flag)):
                ignored.append(description)
            elif not re.fullmatch(r"(.*[/\\])?trtexec(\.exe)?", word):
                kept.append(word)
        if ignored:
            click.echo(f"Ignored, as they only concern trtexec itself: {', '.join(ignored)}", err=True)
        return super().parse_args(ctx, [*kept, *words])


def _take_value(flag: str, value: str, words: deque[str]) -> str:
    """A flag's value, with the words that a shell split off it."""
    if not value:
        if not words or words[0].startswith("--"):
            raise BadInput(f"{flag} needs a value.")
        value = words.popleft()
    while flag != "--profile" and words and _continues_shapes(words[0]):
        value += " " + words.popleft()
    return value


def _continues_shapes(word: str) -> bool:
    return bool(_MORE_SHAPES.fullmatch(word)) and not (
        syntax.PROVIDER_KEY.match(word) or os.path.exists(word)
    )


def _given(*roles: str) -> list[tuple[str, str]]:
    return [(role, text) for role, text in click.get_current_context().meta[_GIVEN] if role in roles]


def _decorate(command: Command, options: list[Any]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def _shape_flag(flag: str, text: str, metavar: str = "SHAPES") -> Callable[[Command], Command]:
    return click.option(flag, metavar=metavar, expose_value=False, help=text)


def shape_options(command: Command) -> Command:
    """The command receives `profiles`, not yet checked against the model; empty when none were given."""

    @functools.wraps(command)
    def with_profiles(*args: Any, profiles_file: Path | None, **options: Any) -> Any:
        given = _given(*syntax.BOUNDS, "profile")
        if profiles_file and given:
            raise BadInput("Give the profiles with --profiles or with shape flags, not both.")
        profiles = syntax.read_profiles(profiles_file) if profiles_file else syntax.parse_profiles(given)
        return command(*args, profiles=profiles, **options)

    return _decorate(
        with_profiles,
        [
            _shape_flag(
                "--minShapes", "As in trtexec: a:1x3x8,b:1x8. Polygraphy's and onnxruntime's forms work."
            ),
            _shape_flag("--optShapes", "The shapes to optimise for. Alone, they make a static profile."),
            _shape_flag("--maxShapes", "Repeat the three flags for each further profile."),
            _shape_flag("--profile", "The number of the profile whose shapes follow.", "N"),
            click.option(
                "--profiles",
                "profiles_file",
                type=click.Path(path_type=Path),
                metavar="FILE",
                help="JSON: a report.json, or its `profiles` value.",
            ),
        ],
    )


def run_shape_option(command: Command) -> Command:
    """The command receives `shapes`, a list of shapes by input name."""

    @functools.wraps(command)
    def with_shapes(*args: Any, **options: Any) -> Any:
        shapes = [each for _, text in _given("shapes") for each in syntax.parse_shapes(text)]
        return command(*args, shapes=shapes, **options)

    return _shape_flag("--shapes", "Shapes to run first. Repeatable.")(with_shapes)


_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_SETTINGS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "fp16": (["--fp16"], {"is_flag": True, "help": "Allow FP16."}),
    "bf16": (["--bf16"], {"is_flag": True, "help": "Allow BF16."}),
    "int8": (["--int8"], {"is_flag": True, "help": "Allow INT8."}),
    "fp8": (["--fp8"], {"is_flag": True, "help": "Allow FP8."}),
    "best": (["--best"], {"is_flag": True, "help": "The same as --fp16 --int8."}),
    "no_tf32": (["--noTF32"], {"is_flag": True, "help": "Turn TF32 off."}),
    "strongly_typed": (["--stronglyTyped"], {"is_flag": True, "help": "Keep the model's own types."}),
    "optimization_level": (["--builderOptimizationLevel"], {"type": click.IntRange(0, 5), "metavar": "N"}),
    "pools": (["--memPoolSize"], {"multiple": True, "metavar": "POOL:SIZE", "help": "Such as workspace:2G."}),
    "workspace": (["--workspace"], {"metavar": "MIB", "help": "The same as --memPoolSize=workspace:MIB."}),
    "sources": (
        ["--tacticSources"],
        {"multiple": True, "metavar": "LIST", "help": "Such as -CUDNN,+CUBLAS."},
    ),
    "static_plugins": (
        ["--staticPlugins", "--plugins"],
        {"type": _FILE, "multiple": True, "help": "A plugin library that the model needs. Repeatable."},
    ),
    "calib": (["--calib"], {"type": _FILE, "help": "An INT8 calibration cache."}),
    "config_script": (
        ["--config-script"],
        {"type": _FILE, "help": "Python whose configure(builder, network, config) runs before each build."},
    ),
}


def settings_options(command: Command) -> Command:
    """The command receives `settings`."""

    @functools.wraps(command)
    def with_settings(*args: Any, **options: Any) -> Any:
        settings = _settings(**{name: options.pop(name) for name in _SETTINGS})
        return command(*args, settings=settings, **options)

    options = [click.option(*names, name, **details) for name, (names, details) in _SETTINGS.items()]
    return _decorate(with_settings, options)


def _settings(
    best: bool, no_tf32: bool, pools: list[str], workspace: str | None, sources: list[str], **plain: Any
) -> Settings:
    memory_pools = flags.parse_memory_pools(",".join(pools))
    if workspace is not None:
        size = flags.parse_size(workspace)
        if memory_pools.setdefault("WORKSPACE", size) != size:
            raise BadInput("--workspace and --memPoolSize give different workspace sizes; keep one.")
    if best:
        plain.update(fp16=True, int8=True)
        if not plain["bf16"]:
            click.echo(
                "--best means --fp16 --int8, as in trtexec 8. To match trtexec 10, add --bf16.", err=True
            )
    tactic_sources = flags.parse_tactic_sources(",".join(sources))
    settings = Settings(tf32=not no_tf32, memory_pools=memory_pools, tactic_sources=tactic_sources, **plain)
    if settings.strongly_typed and (settings.fp16 or settings.bf16 or settings.int8 or settings.fp8):
        raise BadInput("With --stronglyTyped the model's own types decide; drop the precision flags.")
    if settings.calib and not (settings.int8 or settings.config_script):
        raise BadInput("--calib has no effect without --int8; add that, or drop --calib.")
    return settings
