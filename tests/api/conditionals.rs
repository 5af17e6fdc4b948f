//! `when` blocks.

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Error, Execution, Graph, Init, Tensor};

use crate::support::engine;

#[test]
fn sets_checks_and_outputs_take_effect_only_if_every_condition_holds() {
    for execution in [Execution::Graph, Execution::Stream] {
        let g = Graph::new();
        let engine = engine();
        let [outer, inner] = ["outer", "inner"].map(|name| g.scalar(name, DType::Bool));
        let w = g.state("w", DType::F32, [64, 64], Init::Constant(1.0));
        g.when(outer, || {
            w.set(w + 1);
            g.output("after one", w.get().amax_all());
            g.when(inner, || {
                w.set(w.get().matmul(g.eye(DType::F32, 64) * 10));
                g.output("after both", w);
                _ = w.get().index_select(0, g.scalar("row", DType::I64));
            });
        });
        g.output("always", w.get().amin_all());

        let mut step = engine.capture_with(&g, execution).unwrap();
        let mut w = 1.0;
        for (outer, inner) in [(false, true), (true, false), (true, true), (false, false), (true, true), (false, true)]
        {
            step.set("outer", outer)
                .and(step.set("inner", inner))
                .and(step.set("row", if outer && inner { 0 } else { 64 }))
                .unwrap();
            let run = step.replay().unwrap();
            let seen = |name| match run.vec::<f32>(name) {
                Err(Error::DeadOutput { name: dead, launch, .. }) if dead == name && launch == run.number() => None,
                values => Some(values.unwrap()[0]),
            };
            let one = outer.then_some(w + 1.0);
            let both = (outer && inner).then_some((w + 1.0) * 10.0);
            w = both.or(one).unwrap_or(w);
            assert_eq!([seen("after one"), seen("after both"), seen("always")], [one, both, Some(w)]);
        }
        step.set("outer", true).unwrap();
        assert!(matches!(step.replay().unwrap().wait(), Err(Error::IndexOutOfRange { index: 64, .. })));
        assert_eq!(engine.read::<f32>("w").unwrap(), [w; 64 * 64]);
    }
}

#[test]
fn an_output_is_live_even_if_the_block_that_made_its_value_was_not_taken() {
    let g = Graph::new();
    let last = g.state("last", DType::F32, [], Init::Zeros);
    last.set(0);
    g.when(g.scalar("first", DType::Bool), || last.set(g.scalar("x", DType::F32)));
    g.when(g.scalar("second", DType::Bool), || g.output("y", last));
    let mut step = engine().capture(&g).unwrap();
    step.set("x", 5).and(step.set("second", true)).unwrap();
    for first in [true; 8].into_iter().chain([false; 8]) {
        assert_eq!(
            step.set("first", first).and_then(|()| step.replay()).unwrap().item::<f32>("y").unwrap(),
            if first { 5.0 } else { 0.0 }
        );
    }
}

#[test]
fn a_tensor_cannot_leave_its_block() {
    type Use = for<'g> fn(Tensor<'g>, Tensor<'g>);
    let uses: [Use; 7] = [
        |inside, x| _ = inside + x,
        |inside, _| _ = inside.reshape([]),
        |inside, x| _ = inside.grad(x),
        |inside, x| _ = x.grad(inside),
        |inside, x| x.graph().output("y", inside),
        |inside, x| x.graph().state("w", DType::F32, [], Init::Zeros).set(inside),
        |inside, x| x.graph().when(x.gt(0), || x.graph().require_finite(inside)),
    ];
    for (i, misuse) in uses.iter().enumerate() {
        let g = Graph::new();
        let x = g.input("x", DType::F32, []);
        misuse(g.when(x.gt(0), || x.square()), x);
        assert!(
            matches!(g.check(), Err(Error::EscapedTensor { at, .. }) if at.file() == file!()),
            "use {i}: {:?}",
            g.check()
        );
    }
}

#[test]
fn a_condition_is_one_boolean_and_blocks_nest_to_a_limit() {
    fn nest(g: &Graph, depth: usize) {
        g.when(g.scalar("go", DType::Bool), || if depth > 1 { nest(g, depth - 1) } else { g.output("y", 1) });
    }
    let checked = |record: &dyn Fn(&Graph)| {
        let g = Graph::new();
        record(&g);
        engine().capture(&g).map(drop)
    };
    assert!(matches!(checked(&|g| g.when(g.scalar("x", DType::F32), || ())), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(checked(&|g| g.when(g.arange(2).gt(0), || ())), Err(Error::ShapeMismatch { .. })));
    assert!(checked(&|g| nest(g, 32)).is_ok());
    assert!(checked(&|g| nest(g, 33)).unwrap_err().to_string().contains("at most 32"));
}

#[test]
fn the_generator_advances_whether_or_not_a_block_draws() {
    let g = Graph::new();
    let engine = engine();
    g.when(g.scalar("draws", DType::Bool), || g.output("y", g.uniform(DType::F64, [])));
    let mut step = engine.capture(&g).unwrap();
    let thirds = [true, false].map(|earlier| {
        engine.seed(0).unwrap();
        let runs = [earlier, earlier, true].map(|draws| step.set("draws", draws).and_then(|()| step.replay()).unwrap());
        runs[2].item::<f64>("y").unwrap()
    });
    assert_eq!(thirds[0], thirds[1]);
}

#[test]
fn all_the_work_of_a_block_is_guarded() {
    let g = Graph::new();
    let w = g.param("w", DType::F32, [256, 256], Init::Zeros);
    g.when(g.scalar("go", DType::Bool), || {
        w.set(w - (0..4).fold(w.get(), |x, _| x.matmul(w).softmax(1)).square().sum_all().grad(w))
    });
    let plan = Dump::new(Stage::Plan).render(&g).unwrap();
    let unguarded: Vec<_> = plan
        .split("\n#")
        .skip(1)
        .filter(|launch| !launch.contains("\n  if "))
        .map(|launch| launch.split([' ', '\n']).nth(1).unwrap())
        .collect();
    assert_eq!(unguarded, ["upload", "commit"]);
    assert!(
        Dump::new(Stage::Kernels).render(&g).unwrap().rsplit("// ----").next().unwrap().contains("if (!*a0) return;")
    );
}

#[test]
fn a_guarded_update_may_share_a_kernel_with_one_that_always_happens() {
    let g = Graph::new();
    let engine = engine();
    let [w, other] = ["w", "other"].map(|name| g.state(name, DType::F32, [4], Init::Constant(1.0)));
    g.state("previous", DType::F32, [4], Init::Zeros).set(w);
    g.when(g.scalar("go", DType::Bool), || w.set(w + other));
    g.output("norm", w.get().square().sum_all());
    let mut step = engine.capture(&g).unwrap();
    for (go, norm, previous) in [(true, 16.0, 1.0), (false, 16.0, 2.0), (true, 36.0, 2.0)] {
        assert_eq!(step.set("go", go).and_then(|()| step.replay()).unwrap().item::<f32>("norm").unwrap(), norm);
        assert_eq!(engine.read::<f32>("previous").unwrap(), [previous; 4]);
    }
}
