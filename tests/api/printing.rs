//! Printing from inside a step.

use refrain::inspect::{Dump, Stage};
use refrain::{DType, Graph};

use crate::support::{child, engine, role};

fn record(g: &Graph) {
    let x = g.input("x", DType::F32, [2]).print("x\n\"1\"");
    g.when(x.sum_all().gt(4), || _ = (g.arange(40).cast(DType::F32) / x.select(0, 0)).log().print("large"));
    g.output("slope", x.print_grad("slope").square().sum_all().grad(x));
    g.require(x.lt(9).all_all(), "too large");
}

#[test]
fn lines_come_in_launch_order_and_also_from_a_failed_launch() {
    if let Some(role) = role() {
        let g = Graph::new();
        record(&g);
        let g = Graph::parse(&Dump::new(Stage::Graph).render(&g).unwrap()).unwrap();
        assert_eq!(g.outputs().len(), 1);
        let mut step = engine().capture(&g).unwrap();
        let feeds = [[1.0_f32, 2.0], [1.0, 4.0], [-9.0, 9.0], [0.0, 0.0]];
        // The runs are dropped, and nothing waits for them.
        for x in &feeds[..role.parse().unwrap()] {
            _ = step.feed("x", x).and_then(|()| step.replay());
        }
        return;
    }
    let all = [
        r#"launch 1: x\n\"1\" = f32[2] [1.0, 2.0]"#,
        "launch 1: slope = f32[2] [2.0, 4.0]",
        r#"launch 2: x\n\"1\" = f32[2] [1.0, 4.0]"#,
        "launch 2: large = f32[40] [-inf, 0.0, 0.693",
        "launch 2: slope = f32[2] [2.0, 8.0]",
        r#"launch 3: x\n\"1\" = f32[2] [-9.0, 9.0]"#,
        "launch 3: slope = f32[2] [-18.0, 18.0]",
    ];
    // The fourth launch is discarded, or never made.
    for (launches, want) in [("2", &all[..5]), ("4", &all[..])] {
        let output =
            child("printing::lines_come_in_launch_order_and_also_from_a_failed_launch", launches).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        let lines = Vec::from_iter(text.lines().filter(|line| line.starts_with("launch ")));
        assert!(output.status.success() && lines.len() == want.len(), "{text}");
        assert!(lines.iter().zip(want).all(|(line, start)| line.starts_with(start)), "{text}");
        assert!(lines[3].contains("], min 0.0, max 3.66") && lines[3].ends_with(", 1 not finite"), "{text}");
    }
}
