//! Under a memory budget, the planner recomputes what does not fit.

use refrain::inspect::{Check, Dump, Feeds, Format, Stage};
use refrain::nn::{BatchNorm, Conv2d, Layer};
use refrain::optim::{AdamW, Optimizer, Sgd};
use refrain::{DType, Error, Graph, Mode, Precision, Target};

use crate::models::gpt::{Gpt, Sizes};
use crate::support::{engine, figure, noise};

fn transformer(sizes: Sizes, batch: usize, precision: Precision) -> Graph {
    let g = Graph::new();
    let tokens = g.randint(0, sizes.vocab as i64, [batch, sizes.context + 1]);
    let loss = g.with_precision(precision, || {
        Gpt::new(sizes, DType::F32).forward(tokens.slice(1, ..-1)).cross_entropy(tokens.slice(1, 1..))
    });
    AdamW::new(1e-2).apply(loss.param_grads().clip_norm(1.0));
    g.output("loss", loss);
    g
}

fn small_transformer(precision: Precision) -> Graph {
    transformer(Sizes { vocab: 32, width: 16, layers: 6, heads: 2, context: 32 }, 8, precision)
}

/// With dropout, running statistics, and concats that grow.
fn dense_net() -> Graph {
    let g = Graph::new();
    let images = g.with_mode(Mode::Train, || {
        (0..6).fold(noise(&g, "images", DType::F32, &[8, 4, 12, 12]), |x, layer| {
            let normal = BatchNorm::new(format!("norm {layer}"), x.size(1)).forward(x).relu().dropout(0.2);
            g.concat(&[x, Conv2d::new(format!("conv {layer}"), x.size(1), 4, 3).padding(1).forward(normal)], 1)
        })
    });
    let loss = images.square().mean_all();
    Sgd::new(0.1).minimize(loss);
    g.output("loss", loss);
    g
}

/// The losses of three steps, and the device memory in use.
fn train(g: &Graph, budget: Option<usize>) -> refrain::Result<(Vec<f32>, usize)> {
    let engine = engine();
    engine.set_memory_budget(budget);
    let mut step = engine.capture(g)?;
    let losses = (0..3).map(|_| step.replay()?.item("loss")).collect::<refrain::Result<_>>()?;
    Ok((losses, engine.memory().peak_device))
}

#[test]
fn a_step_fits_its_budget_and_keeps_its_bits() {
    for g in [small_transformer(Precision::Strict), small_transformer(Precision::Bf16), dense_net()] {
        let (losses, bytes) = train(&g, None).unwrap();
        for percent in [90, 70] {
            let budget = bytes * percent / 100;
            let (found, used) = train(&g, Some(budget)).unwrap();
            assert_eq!(found, losses);
            assert!(used <= budget, "{used} of {budget}");
        }
    }
}

#[test]
fn check_follows_the_repeated_launches() {
    let g = dense_net();
    let engine = engine();
    engine.set_memory_budget(Some(train(&g, None).unwrap().1 * 7 / 10));
    let verdict = Check::new().steps(1).run(&engine, &g, &Feeds::new(&g).unwrap()).unwrap();
    assert!(verdict.mismatch().is_none(), "{verdict}");
}

#[test]
fn the_dump_says_what_half_the_memory_costs() {
    let g = transformer(Sizes { vocab: 8192, width: 512, layers: 12, heads: 8, context: 1024 }, 16, Precision::Bf16);
    let dump = Dump::new(Stage::Plan).target(Target::Sm(90));
    let total = |plan: &str| figure(plan, "workspace") + figure(plan, "variables");
    let plain = dump.render(&g).unwrap();
    assert_eq!(dump.clone().memory_budget(Some(2 * total(&plain))).render(&g).unwrap(), plain);

    let dump = dump.memory_budget(Some(total(&plain) / 2));
    let fitted = dump.render(&g).unwrap();
    assert!(total(&fitted) <= total(&plain) / 2);
    let report: serde_json::Value = serde_json::from_str(&dump.format(Format::Json).render(&g).unwrap()).unwrap();
    let cost = &report["summary"]["recomputation"];
    assert_eq!(cost["launches"], figure(&fitted, "launches repeat"));
    let repeats = report["nodes"].as_array().unwrap().iter().filter(|node| node["pass"] == "recomputed");
    assert_eq!(cost["launches"], repeats.count());
    // A second forward pass would add about a third.
    assert!((0.01..0.33).contains(&cost["added_share"].as_f64().unwrap()), "{cost}");
}

#[test]
fn a_step_that_cannot_fit_names_its_largest_buffers() {
    let g = transformer(Sizes { vocab: 4096, width: 16, layers: 2, heads: 2, context: 32 }, 8, Precision::Strict);
    let error = train(&g, Some(3 << 20)).unwrap_err();
    let Error::OutOfMemory { needed, available, largest, .. } = &error else { panic!("{error}") };
    assert!(needed > available && *available <= 3 << 20, "{error}");
    assert_eq!(largest[0].1, 8 * 32 * 4096 * 4);
    assert!(error.to_string().contains("largest buffers are ") && largest[0].0.contains("4096]"), "{error}");
}
