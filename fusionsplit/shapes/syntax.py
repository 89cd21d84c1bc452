"""The ways that trtexec, Polygraphy, onnxruntime and report.json write shapes."""

import json
import operator
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fusionsplit.errors import BadInput
from fusionsplit.profiles import Profile, Shape, ShapeRange

BOUNDS = ShapeRange._fields

_NUMBER = r"-?[0-9]{1,19}"
_ENTRY = re.compile(
    rf"""[\s,'"]*?
    (?: (?P<quote>['"]) (?P<quoted>[^'"]+) (?P=quote) | (?P<name>[^\s,'"][^,]*?) )
    \s*:\s*
    (?P<dims> {_NUMBER} (?:\s*[x\u00d7]\s*{_NUMBER})*
            | \[\s* (?:{_NUMBER} (?:\s*,\s*{_NUMBER})* \s*,?\s*)? \]
            | scalar )
    (?=[\s,'"]|$) (?!['"]?\s*:)""",
    re.VERBOSE | re.IGNORECASE,
)
_PADDING = " \t\r\n,'\""
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
#: The name of onnxruntime's provider option or environment variable, pasted along with its value.
PROVIDER_KEY = re.compile(
    r"""\s*['"]?(?:trt|ort_tensorrt)_profile_(min|opt|max)_shapes['"]?\s*(?:[=:|]|$)""", re.IGNORECASE
)


def parse_shapes(text: str) -> list[dict[str, Shape]]:
    """Read one flag's value. As in onnxruntime, a name's second shape belongs to a second set."""
    by_name = defaultdict(list)
    for name, shape in _entries(text):
        by_name[name].append(shape)
    if len({len(shapes) for shapes in by_name.values()}) > 1:
        counts = ", ".join(f"{len(shapes)} for {name!r}" for name, shapes in by_name.items())
        raise BadInput(
            f"The shapes {text!r} are ambiguous: a repeated name starts the next profile, but there are "
            f"{counts}. Name each input once per profile."
        )
    return [dict(zip(by_name, shapes, strict=True)) for shapes in zip(*by_name.values(), strict=True)]


def _entries(text: str) -> list[tuple[str, Shape]]:
    # trtexec's help tells users to escape quotes, and cmd.exe passes the backslashes on.
    rest = re.sub(r"""\\(['"])""", r"\1", text.translate(_CURLY_QUOTES))
    if key := PROVIDER_KEY.match(rest):
        rest = rest[key.end() :]
    entries: list[tuple[str, Shape]] = []
    while rest.strip(_PADDING) or not entries:
        if not (entry := _ENTRY.match(rest)):
            raise BadInput(
                f"Cannot read a shape at {rest.strip(_PADDING)!r}. Write NAME:1x3x8, NAME:[1,3,8] or "
                "NAME:scalar, with whole numbers, and commas between inputs."
            )
        shape = tuple(map(int, re.findall(_NUMBER, entry["dims"])))
        entries.append((entry["quoted"] or entry["name"], shape))
        rest = rest[entry.end() :]
    return entries


def parse_profiles(flags: Iterable[tuple[str, str]]) -> list[Profile]:
    """Read shape flags in the order given, each as ("min" | "opt" | "max" | "profile", its value)."""
    groups: dict[int | None, dict[str, list[dict[str, Shape]]]] = {}
    number = None
    for flag, text in flags:
        if flag == "profile":
            number = _profile_number(text, groups)
            groups[number] = {}
        else:
            _check_provider_key(flag, text)
            groups.setdefault(number, {}).setdefault(flag, []).extend(parse_shapes(text))
    if None in groups:
        if len(groups) > 1:
            raise BadInput(
                "Shapes come before the first --profile, so it is unclear which profile they belong to. "
                "Put --profile=N before each group."
            )
        return _pair_up(groups[None], first=0)
    profiles = []
    for number in range(len(groups)):
        if not groups.get(number):
            raise BadInput(f"--profile={number} has no shapes. Number the profiles from 0, with no gaps.")
        if any(len(sets) > 1 for sets in groups[number].values()):
            raise BadInput(f"--profile={number} repeats a flag or an input; it takes one set of shapes.")
        profiles += _pair_up(groups[number], first=number)
    return profiles


def _profile_number(text: str, taken: Iterable[int | None]) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text.strip()):
        raise BadInput(f"--profile takes a number, not {text!r}. For a file, use --profiles.")
    if int(text) in taken:
        raise BadInput(f"--profile={int(text)} is given twice.")
    return int(text)


def _check_provider_key(bound: str, text: str) -> None:
    if (key := PROVIDER_KEY.match(text)) and key[1].lower() != bound:
        raise BadInput(f"--{bound}Shapes was given onnxruntime's {key[1].lower()} shapes: {text!r}.")


def _pair_up(group: dict[str, list[dict[str, Shape]]], first: int) -> list[Profile]:
    if len({len(sets) for sets in group.values()}) > 1:
        counts = ", ".join(f"{len(group.get(bound, []))} {bound}" for bound in BOUNDS)
        raise BadInput(
            f"The profiles are ambiguous: there are {counts} sets of shapes. "
            "Give all three for each profile, or put --profile=N before each group."
        )
    profiles = []
    for number, sets in enumerate(zip(*group.values(), strict=True), first):
        by_name: dict[str, dict[str, Shape]] = defaultdict(dict)
        for bound, shapes in zip(group, sets, strict=True):
            for name, shape in shapes.items():
                by_name[name][bound] = shape
        profiles.append({name: _complete(name, given, number) for name, given in by_name.items()})
    return profiles


def _complete(name: str, given: dict[str, Shape], number: int) -> ShapeRange:
    if given.keys() == {"opt"}:
        return ShapeRange(*[given["opt"]] * 3)
    if given.keys() == {"min", "max"}:
        if given["min"] == given["max"]:
            return ShapeRange(*[given["min"]] * 3)
        raise BadInput(
            f"Profile {number} has no opt shape for {name!r}. trtexec would take the max shape and "
            "Polygraphy the min, and opt decides which fusions are made: add --optShapes."
        )
    if missing := [f"--{bound}Shapes" for bound in BOUNDS if bound not in given]:
        raise BadInput(f"Profile {number} lacks {' and '.join(missing)} for {name!r}.")
    return ShapeRange(**given)


def read_profiles(path: Path) -> list[Profile]:
    """Read a JSON file that holds report.json's `profiles` value, or a whole report."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}.") from None
    if isinstance(data, dict) and "profiles" in data:
        data = data["profiles"]
    if not (profiles := as_profiles(data)):
        raise BadInput(f"{path} holds no profiles.")
    return profiles


def as_profiles(data: Any) -> list[Profile]:
    """Profiles from plain data: a list of {input: [min, opt, max]}, or one of those alone."""
    if isinstance(data, Mapping):
        data = [data]
    if not isinstance(data, list | tuple) or not all(isinstance(each, Mapping) for each in data):
        raise BadInput('Profiles are a list of {input: [min, opt, max]}, such as [{"x": [[1], [2], [4]]}].')
    return [{str(name): _as_range(name, shapes) for name, shapes in each.items()} for each in data]


def _as_range(name: str, shapes: Any) -> ShapeRange:
    if isinstance(shapes, Mapping) and shapes.keys() == set(BOUNDS):
        shapes = [shapes[bound] for bound in BOUNDS]
    if not isinstance(shapes, list | tuple) or len(shapes) != len(BOUNDS):
        raise BadInput(f"Input {name!r} needs three shapes, [min, opt, max], not {shapes!r}.")
    return ShapeRange(*(as_shape(name, shape) for shape in shapes))


def as_shape(name: str, dims: Any) -> Shape:
    try:
        if not isinstance(dims, str | Mapping) and not any(isinstance(dim, bool) for dim in dims):
            return tuple(map(operator.index, dims))
    except TypeError:
        pass
    raise BadInput(f"A shape of input {name!r} must be a list of whole numbers, not {dims!r}.")


def format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """One flag's value, as trtexec writes it."""
    return ",".join(f"{_quote_name(name)}:{format_shape(shape)}" for name, shape in shapes.items())


def _quote_name(name: str) -> str:
    return f"'{name}'" if re.search(r"[\s,]", name) else name


def format_flags(profiles: Sequence[Profile]) -> str:
    """The flags that give these profiles, quoted for a shell."""
    words = []
    for number, profile in enumerate(filter(None, profiles)):
        if len(profiles) > 1:
            words.append(f"--profile={number}")
        for index, bound in enumerate(BOUNDS):
            shapes = format_shapes({name: each[index] for name, each in profile.items()})
            words.append(f"--{bound}Shapes={shlex.quote(shapes)}")
    return " ".join(words)
