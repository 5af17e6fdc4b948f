//! ONNX's image operators, against the ops that `images.rs` compares with PyTorch. `tests/oracles` has more forms.

use refrain::Interpolation::{Cubic, Linear};
use refrain::nn::{Layer, Upsample};
use refrain::onnx::Model;
use refrain::{DType, Error, Graph, GridPadding, Tensor};

use crate::onnx_writer::{FLOAT, Message, graph, node};
use crate::support::{assert_close, noise, refused, run_once};

fn text(node: Message, name: &str, value: &str) -> Message {
    node.bytes(5, Message::default().bytes(1, name).bytes(4, value).number(20, 3))
}

fn list(node: Message, name: &str, values: &[i64]) -> Message {
    node.bytes(5, values.iter().fold(Message::default().bytes(1, name).number(20, 7), |list, &x| list.number(8, x)))
}

fn resize(scales: &[f32], mode: &str, transformation: &str) -> Message {
    let node =
        text(text(node("y = Resize x roi scales"), "mode", mode), "coordinate_transformation_mode", transformation);
    graph().floats("roi", &[0], &[]).floats("scales", &[scales.len() as i64], scales).node(node)
}

fn of_images(nodes: Message) -> Message {
    nodes.input("x", FLOAT, "2 4 5 2").output("y")
}

#[track_caller]
fn assert_computes(model: &Model, op: for<'g> fn(Tensor<'g>) -> Tensor<'g>) {
    let g = Graph::new();
    let x = noise(&g, "x", DType::F32, &[2, 4, 5, 2]);
    assert_eq!(model.forward(x).shape(), op(x).shape());
    for (name, y) in [("got", model.forward(x)), ("want", op(x))] {
        g.output(name, g.concat(&[y.flatten(0), y.square().sum_all().grad(x).flatten(0)], 0).cast(DType::F64));
    }
    let run = run_once(&g);
    assert_close("the result and its gradient", &run.vec("got").unwrap(), &run.vec("want").unwrap(), 2e-5);
}

#[test]
fn each_operator_is_its_op() {
    let load = |nodes| of_images(nodes).load().unwrap();
    let single = |node| load(graph().node(node));
    assert_computes(&load(resize(&[1.0, 1.0, 0.75, 2.5], "cubic", "half_pixel")), |x| {
        Upsample::scale_factor([0.75, 2.5]).mode(Cubic).forward(x)
    });
    assert_computes(&load(resize(&[1.0, 1.0, 2.0, 2.0], "linear", "align_corners")), |x| {
        x.interpolate([10, 4], Linear, true)
    });
    assert_computes(&load(graph().floats("s", &[4], &[1.0, 1.0, 2.0, 3.0]).nodes("y = Upsample x s")), |x| {
        x.upsample_nearest([2, 3])
    });
    assert_computes(&single(text(node("y = GridSample x x"), "padding_mode", "border")), |x| {
        x.grid_sample(x, Linear, GridPadding::Border, false)
    });
    assert_computes(&single(text(node("y = DepthToSpace x"), "mode", "CRD").int("blocksize", 2)), |x| {
        x.pixel_shuffle(2)
    });
    let round_trip = graph()
        .node(node("a = DepthToSpace x").int("blocksize", 2))
        .node(node("y = SpaceToDepth a").int("blocksize", 2));
    assert_computes(&load(round_trip), |x| x);
    assert_computes(&single(node("y = GlobalMaxPool x")), |x| x.adaptive_max_pool2d(1));

    let transposed = list(list(node("y = ConvTranspose x w"), "strides", &[2, 3]), "pads", &[3, 0, 1, 1]);
    let weight = graph().integers("order", &[4], &[4, 2, 5, 2]).nodes("w = Reshape x order");
    assert_computes(&load(weight.node(transposed)), |x| {
        x.conv_transpose2d(x.reshape([4, 2, 5, 2]), [2, 3], 0, 0, 1, 1).slice(2, (3, -1)).slice(3, ..-1)
    });
}

#[test]
fn aligned_corners_of_a_fractional_size_are_read_only_from_pytorch() {
    let file = of_images(resize(&[1.0, 1.0, 1.5, 1.0], "linear", "align_corners"));
    let error = file.load().and_then(|model| model.to_graph()).unwrap_err();
    assert!(
        matches!(error, Error::Unsupported { .. }) && error.to_string().contains("align_corners of Resize"),
        "{error}"
    );

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    std::fs::write(&path, Message(file.model()).bytes(2, "pytorch")).unwrap();
    assert_computes(&Model::load(path).unwrap(), |x| x.interpolate([7, 2], Linear, true));
}

#[test]
fn bad_nodes_are_refused() {
    let cases = [
        (resize(&[2.0, 2.0], "linear", "half_pixel"), "scales or sizes, for each of 4 axes"),
        (resize(&[1.0, 1.0, -2.0, 1.0], "linear", "half_pixel"), "the scale -2 is not a positive"),
        (resize(&[1.0, 1.0, 1e30, 1.0], "nearest", "half_pixel"), "passes the limit of 2^24"),
        (resize(&[1.0; 4], "lanczos", "half_pixel"), "mode=lanczos of Resize"),
        (resize(&[1.0; 4], "linear", "tf_crop_and_resize"), "tf_crop_and_resize of Resize with scales"),
        (graph().node(node("y = DepthToSpace x").int("blocksize", 0)), "the blocksize 0"),
        (graph().node(node("y = DepthToSpace x").int("blocksize", i64::MAX)), "fill squares"),
        (graph().node(node("y = SpaceToDepth x").int("blocksize", 2)), "that 2 divides"),
        (graph().node(list(node("y = ConvTranspose x x"), "output_shape", &[4, -1])), "the output_shape"),
        (graph().node(list(node("y = ConvTranspose x x"), "pads", &[9; 4])), "leaves some output"),
    ];
    for (nodes, reason) in cases {
        refused(of_images(nodes).load().and_then(|model| model.to_graph()), reason);
    }
}
