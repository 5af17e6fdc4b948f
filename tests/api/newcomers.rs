//! The whole message for each of the mistakes that a newcomer is likeliest to make.
//!
//! `HERE` in a snapshot stands for the line of the mistake.

use refrain::nn::{Dropout, Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Graph, Step, Tensor};

use crate::support::engine;

/// The mistake is on the line that follows the call of this.
#[track_caller]
fn snapshot(message: &str) -> impl Fn(refrain::Result<()>) {
    let here = format!("{}:{}", file!(), std::panic::Location::caller().line() + 1);
    move |result| assert_eq!(result.unwrap_err().to_string().replace(&here, "HERE"), message)
}

/// Makes the mistake with images of `f32[32, 28, 28]`.
fn recording(mistake: impl for<'g> FnOnce(&'g Graph, Tensor<'g>) -> Tensor<'g>) -> refrain::Result<()> {
    let g = Graph::new();
    g.output("result", mistake(&g, g.input("images", DType::F32, [32, 28, 28])));
    engine().capture(&g).map(drop)
}

/// Makes the mistake with a step that takes `images` of `f32[2, 2]` and the scalar `lr`.
fn running<T>(mistake: impl FnOnce(&mut Step) -> refrain::Result<T>) -> refrain::Result<()> {
    let g = Graph::new();
    g.output("loss", g.input("images", DType::F32, [2, 2]).sum_all() * g.scalar("lr", DType::F32));
    mistake(&mut engine().capture(&g).unwrap()).map(drop)
}

#[test]
#[rustfmt::skip]
fn a_wrong_shape() {
    let expect = snapshot("linear in \"fc\": expected a last axis of size 784, found shape [32, 28, 28]; make the layer for 28 inputs, or `flatten` or `transpose` the tensor (at HERE)");
    expect(recording(|_, x| Linear::new("fc", 784, 10).forward(x)));
    let expect = snapshot("matmul: expected a right operand that fits a left one of shape [32, 784], found shape [10, 784]; transpose it with `t()` (at HERE)");
    expect(recording(|g, x| x.flatten(1).matmul(g.ones(DType::F32, [10, 784]))));
    let expect = snapshot("sub: expected a shape that broadcasts with [32, 28, 28], found shape [32]; axes line up from the last, so add one of size 1 with `unsqueeze`, or `reshape` (at HERE)");
    expect(recording(|_, x| x - x.mean([1, 2])));
    let expect = snapshot("mse_loss: expected a target of shape [32, 1], found shape [32]; a loss does not broadcast, so `reshape` or `squeeze` one of the two (at HERE)");
    expect(recording(|g, _| g.ones(DType::F32, [32, 1]).mse_loss(g.ones(DType::F32, [32]))));
}

#[test]
#[rustfmt::skip]
fn a_loss_that_is_not_reduced() {
    let expect = snapshot("minimize: expected a single number, found shape [32, 28, 1]; reduce it first, with `mean_all` or `sum_all` (at HERE)");
    expect(recording(|_, x| { AdamW::new(1e-3).minimize(Linear::new("fc", 28, 1).forward(x)); x }));
}

#[test]
#[rustfmt::skip]
fn a_short_batch() {
    let expect = snapshot("input \"images\": expected shape [2, 2] (4 elements), found shape [2]; shapes are fixed, so pad the batch, or keep a step for each shape in a `StepCache` (at HERE)");
    expect(running(|step| step.feed("images", &[0.5_f32; 2])));
}

#[test]
#[rustfmt::skip]
fn a_wrong_type() {
    let expect = snapshot("input \"images\": expected f32, found f64; use elements of type `f32` (Rust takes a bare literal for `f64`) (at HERE)");
    expect(running(|step| step.feed("images", &[0.5; 4])));
    let expect = snapshot("cross_entropy: expected indices of an integer type, found f32; declare them as `DType::I64`, or convert them with `cast` (at HERE)");
    expect(recording(|g, x| x.flatten(1).cross_entropy(g.input("labels", DType::F32, [32]))));
    let expect = snapshot("linear in \"fc\": expected f32, the layer's type, found u8; convert the input with `cast`, or make the layer with that `dtype` (at HERE)");
    expect(recording(|g, _| Linear::new("fc", 784, 10).forward(g.input("pixels", DType::U8, [32, 784]))));
}

#[test]
#[rustfmt::skip]
fn a_wrong_name() {
    let expect = snapshot("there is no input named \"image\"; did you mean \"images\"? (at HERE)");
    expect(running(|step| step.feed("image", &[0.5_f32; 4])));
    let expect = snapshot("there is no input named \"lr\"; it is a scalar, so `set` it (at HERE)");
    expect(running(|step| step.feed("lr", &[0.5_f32])));
    let expect = snapshot("there is no output named \"accuracy\"; use one of [\"loss\"] (at HERE)");
    expect(running(|step| step.set("lr", 1).and(step.feed("images", &[0_f32; 4])).and(step.replay())?.item::<f32>("accuracy")));
    let expect = snapshot("there is no variable named \"fc.weight\"; there are none (at HERE)");
    expect(engine().read::<f32>("fc.weight").map(drop));
}

#[test]
#[rustfmt::skip]
fn a_wrong_axis() {
    let expect = snapshot("softmax: there is no axis 3 among 3 axes; use 0 to 2, or -1 to -3 from the end (at HERE)");
    expect(recording(|_, x| x.softmax(3)));
}

#[test]
#[rustfmt::skip]
fn a_missing_mode() {
    let expect = snapshot("dropout: record it inside `graph.with_mode(Mode::Train, ..)` or `Mode::Eval` (at HERE)");
    expect(recording(|_, x| Dropout::new(0.1).forward(x)));
}

#[test]
#[rustfmt::skip]
fn a_missing_feed() {
    let expect = snapshot("input \"images\" was not fed; call `feed` before every replay, since each one uses its inputs up (at HERE)");
    expect(running(|step| step.set("lr", 1).and(step.feed("images", &[0_f32; 4])).and(step.replay()).and(step.replay())));
    let expect = snapshot("scalar \"lr\" has no value; call `set` before the first replay (at HERE)");
    expect(running(|step| step.feed("images", &[0_f32; 4]).and(step.replay())));
}

#[test]
#[rustfmt::skip]
fn a_name_clash() {
    let expect = snapshot("the name \"fc.weight\" belongs to another layer; rename one, or clone the layer to share its weights (at HERE)");
    expect(recording(|_, x| (0..2).fold(x, |x, _| Linear::new("fc", 28, 28).forward(x))));
    let expect = snapshot("the name \"fc.weight\" is already param f32[10, 28] from HERE; give one of them another name (at HERE)");
    expect(recording(|_, x| Linear::new("fc", 10, 2).forward(Linear::new("fc", 28, 10).forward(x))));
}

#[test]
#[rustfmt::skip]
fn an_escaped_tensor() {
    let expect = snapshot("add: an operand comes from HERE, inside a `when` block or a loop that has ended; `set` a variable in the block and `get` it after, or choose with `if_else` (at HERE)");
    expect(recording(|g, x| g.when(x.sum_all().gt(0), || x.relu()) + 1));
}

#[test]
#[rustfmt::skip]
fn a_mistake_in_a_layer_names_the_line_in_that_layer() {
    struct Own;
    impl Layer for Own {
        fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> { x.softmax(7) }
    }
    let here = format!("{}:{})", file!(), line!() - 2);
    assert!(recording(|_, x| Own.forward(x)).unwrap_err().to_string().ends_with(&here));

    // A bare `dyn` hides the call, so there it is the line that made the layer.
    let message = "dropout: record it inside `graph.with_mode(Mode::Train, ..)` or `Mode::Eval` (at HERE)";
    let expect = snapshot(message);
    let layer: Box<dyn Layer> = Box::new(Dropout::new(0.1));
    expect(recording(|_, x| layer.as_ref().forward(x)));
    let expect = snapshot(message);
    expect(recording(|_, x| layer.forward(x)));
}
