from cut_helpers import parse

from fusionsplit.graph.roles import find_roles, shape_inputs


def test_shape_chains_feed_shapes_and_masks_do_not():
    roles = find_roles(
        parse("""g (float[N] x) => (float[S, S] y) <int64[1] two = {2}, float[1] w = {2}> {
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            root = Sqrt(real)
            side = Cast<to = 7>(root)
            square = Tile(side, two)
            grid = Reshape(x, square)
            ones = ConstantOfShape(square)
            mask = Trilu(ones)
            negative = Neg(w)
            noise = RandomUniformLike(w)
            y = Sum(grid, mask, negative, noise)
        }""").graph
    )
    assert roles.feeds_shape == {"shape", "real", "root", "side", "square", "two"}
    assert roles.constant == {"two", "w", "negative"}
    assert roles.derived == roles.constant | roles.feeds_shape | {"ones", "mask"}


def test_values_are_followed_through_bodies():
    roles = find_roles(
        parse("""g (float[N] x, bool flag) => (float[M] y, float[N] z) <int64[1] one = {1}> {
            size = Shape(x)
            long = Greater(size, one)
            target = If(long) <
                then_branch = a () => (int64[1] doubled) { doubled = Add(size, size) },
                else_branch = b () => (int64[1] same) { same = Identity(size) }>
            y = ConstantOfShape(target)
            z = If(flag) <
                then_branch = c () => (float[N] plain) { plain = Relu(x) },
                else_branch = d () => (float[N] zeros) { zeros = ConstantOfShape(size) }>
        }""").graph
    )
    assert roles.feeds_shape == {"size", "one", "long", "target", "doubled", "same"}
    assert {"y", "zeros"} <= roles.derived
    assert not {"z", "plain"} & roles.derived


def test_a_function_call_counts_as_its_body():
    proto = parse("""g (float[N] x, int64[2] target) => (float[A, B] y) { y = local.Fold(x, target) }
        <domain: "local", opset_import: ["": 17]> Fold (a, s) => (b) { b = Reshape(a, s) }""")
    assert shape_inputs(proto.graph, proto.functions) == ["target"]


def test_an_id_that_only_sways_a_predicted_length_is_no_shape_input():
    graph = parse("""g (float[N] x, int64[1] speaker, int64[1] repeats) => (float[M] y, float[K] z)
        <float[2] table = {1, 2}> {
            voice = Gather(table, speaker)
            durations = Mul(x, voice)
            sum = ReduceSum(durations)
            length = Cast<to = 7>(sum)
            y = ConstantOfShape(length)
            z = Tile(x, repeats)
        }""").graph
    assert shape_inputs(graph) == ["repeats"]
    assert {"speaker", "x"} <= find_roles(graph).feeds_shape


def test_inside_qdq_reaches_from_quantize_to_dequantize():
    roles = find_roles(
        parse("""g (float[2, 3] x) => (float[3, 2] y) <float scale = {0.1}, int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)
            moved = Transpose(q)
            y = DequantizeLinear(moved, scale, zero)
        }""").graph
    )
    assert roles.inside_qdq == {"q", "moved"}
