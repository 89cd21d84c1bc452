import pytest
from onnx.parser import parse_graph

from fusionsplit.errors import BadInput
from fusionsplit.shapes.guess import guess_profiles
from fusionsplit.shapes.resolve import needs_profiles, resolve_profiles, resolve_shapes


def graph_of(inputs, body="y = Identity(x)"):
    return parse_graph(f"g ({inputs}) => (float y) {{ {body} }}")


TEXT = graph_of("int64[B, S] ids, float[3] x, int64[B, S] ids_mask")
RESHAPE = graph_of("float[4, 6] x, int64[2] size", "y = Reshape(x, size)")
RANGE = [[1, 1], [2, 8], [4, 16]]


def test_wildcards_expand_and_static_inputs_are_added_in_order():
    (profile,) = resolve_profiles(TEXT, [{"*": RANGE}])
    assert list(profile) == ["ids", "x", "ids_mask"]
    assert profile["ids_mask"].max == (4, 16)
    assert profile["x"] == ((3,),) * 3


def test_an_exact_name_wins_over_a_pattern():
    graph = graph_of("float[?, ?] x, float[?] x2")
    (profile,) = resolve_profiles(graph, [{"x2": [[1], [1], [9]], "x*": RANGE}])
    assert (profile["x"].max, profile["x2"].max) == ((4, 16), (9,))


def test_a_static_model_needs_no_profile():
    graph = graph_of("float[2, 3] x")
    assert not needs_profiles(graph)
    assert resolve_profiles(graph, []) == guess_profiles(graph, None) == [{"x": ((2, 3),) * 3}]


def test_a_shape_tensor_takes_values():
    assert needs_profiles(RESHAPE)
    assert resolve_profiles(RESHAPE, [{"size": [[2, -1], [3, -1], [4, -1]]}])[0]["size"].opt == (3, -1)
    with pytest.raises(BadInput, match="Give 2 of them"):
        resolve_profiles(RESHAPE, [{"size": [[2]] * 3}])


@pytest.mark.parametrize(
    "profile, cause",
    [
        ({"idz": RANGE}, "no input 'idz'. Did you mean 'ids'"),
        ({"q*": RANGE}, "Its inputs are: 'ids', 'x'"),
        ({"*i*": RANGE}, "more than one"),
        ({"ids": RANGE}, "no shape for the dynamic input 'ids_mask'"),
        ({"*": [[1], [2], [4]]}, "has rank 1, but 'ids' .* has rank 2"),
        ({"*": [[5, 1], [2, 8], [4, 16]]}, "min <= opt <= max"),
        ({"*": [[-1, 1], [2, 8], [4, 16]]}, "negative"),
        ({"*": RANGE, "x": [[3], [3], [4]]}, "dimension 0 is fixed at 3"),
        ({"*": RANGE, "ids": [[1, 1], [2, 8], [4, 32]]}, "dimension 'S'"),
        ({"*": RANGE, "i*": [[1, 1]] * 3}, "two patterns"),
        ({"*": [[1, 1], [2, 8], [10**6, 10**6]]}, "limit of 16 GiB"),
    ],
)
def test_refusals_name_the_cause(profile, cause):
    with pytest.raises(BadInput, match=cause):
        resolve_profiles(TEXT, [profile])


def test_shapes_pair_with_every_profile_that_holds_them():
    profiles = resolve_profiles(TEXT, [{"*": RANGE}, {"*": [[4, 1], [6, 8], [8, 16]]}])
    pairs = resolve_shapes(TEXT, profiles, [{"*": (4, 5)}, {"*": (7, 5)}])
    assert [(number, shapes["ids"]) for number, shapes in pairs] == [(0, (4, 5)), (1, (4, 5)), (1, (7, 5))]
    assert pairs[0][1]["x"] == (3,)
    with pytest.raises(BadInput, match="outside every profile"):
        resolve_shapes(TEXT, profiles, [{"*": (9, 5)}])


def guess(graph, accepts=lambda shapes: True):
    calls = []
    profiles = guess_profiles(graph, lambda shapes: calls.append(shapes) or accepts(shapes))
    return profiles, calls


def test_guess_for_text_has_several_batch_ranges():
    profiles, calls = guess(TEXT)
    assert [profile["ids"] for profile in profiles] == [
        ((1, 1), (2, 32), (4, 128)),
        ((4, 1), (6, 32), (8, 128)),
    ]
    assert len(calls) == 4


def test_guess_keeps_a_batch_that_is_baked_in():
    profiles, _ = guess(TEXT, lambda shapes: shapes["ids"][0] == 1 and 8 <= shapes["ids"][1] <= 77)
    assert [profile["ids"] for profile in profiles] == [((1, 8), (1, 32), (1, 64))]


def test_guess_for_images_that_must_be_multiples_of_64():
    graph = graph_of("float[1, 3, ?, ?] x, float[1, ?, ?, ?] right")
    (profile,), _ = guess(graph, lambda shapes: shapes["x"] == shapes["right"] and shapes["x"][2] % 64 == 0)
    assert profile["right"] == ((1, 3, 128, 128), (1, 3, 256, 256), (1, 3, 384, 384))


def test_guess_reads_channels_from_the_first_layer():
    graph = parse_graph("g (float[1, C, T] x) => (float y) <float[1, 2, 1] w = {1, 1}> { y = Conv(x, w) }")
    assert guess(graph)[0][0]["x"] == ((1, 2, 1), (1, 2, 32), (1, 2, 128))


def test_guess_follows_scaled_names():
    graph = graph_of("float[1, 3, H, W] x, float[1, 4, A, W] small")
    graph.input[1].type.tensor_type.shape.dim[2].dim_param = "H//8"
    assert guess(graph)[0][0]["small"].opt == (1, 4, 28, 224)


def test_guess_for_tokens_that_form_a_square():
    (profile,), _ = guess(graph_of("float[1, 8, ?, 4] x"), lambda shapes: shapes["x"][2] ** 0.5 % 1 == 0)
    assert [shape[2] for shape in profile["x"]] == [16, 64, 256]


def test_guess_for_audio():
    assert guess(graph_of("float[1, T] waveform"))[0][0]["waveform"].opt == (1, 16000)


@pytest.mark.parametrize("total", ["past_sequence_length + 1", "total_sequence_length", "unk__3", ""])
@pytest.mark.parametrize("new", ["S", "1"])
def test_guess_for_a_kv_cache(total, new):
    graph = graph_of(f"int64[B, {new}] x, int64[B, T] attention_mask, float[B, 12, P, 64] past_key_0")
    graph.input[1].type.tensor_type.shape.dim[1].dim_param = total
    for profile in guess(graph)[0]:
        for ids, mask, past in zip(*profile.values(), strict=True):
            assert mask == (ids[0], past[2] + ids[1])
        assert profile["past_key_0"].min[2] < profile["past_key_0"].max[2]


def test_guess_asks_for_shapes_when_nothing_runs():
    with pytest.raises(BadInput, match=r"'ids' \[B, S\].*--optShapes"):
        guess(TEXT, lambda shapes: False)
