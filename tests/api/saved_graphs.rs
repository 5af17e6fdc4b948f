//! `graphs/` holds the current steps of the benchmarks and the examples, each beside its plan's summary.

use clap::Parser;
use refrain::inspect::{Dump, Stage};
use refrain::nn::{Layer, Linear};
use refrain::optim::{ModelAverage, Optimizer, Sgd};
use refrain::{DType, Graph};

use crate::examples::{classify, gan, lora, pinn, sequences, train_text};

type Record<'a> = &'a dyn Fn(&Graph);

fn model_average(g: &Graph) {
    let loss =
        Linear::new("fc", 8, 1).forward(g.input("x", DType::F32, [16, 8])).mse_loss(g.input("y", DType::F32, [16, 1]));
    Sgd::new(g.scalar("lr", DType::F32)).minimize(loss);
    ModelAverage::new(0.15).window(4, 100).accumulate(g.params(""));
    g.output("loss", loss);
}

pub fn all() -> Vec<(&'static str, Graph)> {
    const F32: DType = DType::F32;
    let text = train_text::gpt::Gpt::new(
        train_text::gpt::Sizes { vocab: 96, width: 128, layers: 2, heads: 4, context: 64 },
        F32,
    );
    let adapted = lora::adapted(lora::gpt::Sizes { vocab: 10, width: 64, layers: 2, heads: 4, context: 12 }, 4, F32);
    let classifier = classify::Model::new(784);
    let options = classify::Options::parse_from(["classify"]);
    let examples: [(_, Record<'_>); 7] = [
        ("train_text", &|g| train_text::record_training(g, &text, 16, 64)),
        ("classify", &|g| _ = classify::record_training(g, &classifier, &options, 128, 2345)),
        ("gan", &|g| _ = gan::Gan::new(64, F32).record_training(g, 256)),
        ("pinn", &|g| pinn::Pinn::new(32, F32).record_training(g, 256)),
        ("lora", &|g| lora::record_tuning(g, &adapted, 32)),
        ("sequences", &|g| sequences::Model::new(48, F32).record_training(g, &[64, 16])),
        ("model-average", &model_average),
    ];
    let recorded = examples.map(|(name, record)| {
        let g = Graph::new();
        record(&g);
        (name, g)
    });
    // The larger GPTs differ from the tiny one only in their sizes.
    let workloads = crate::workloads::all().into_iter().take(4);
    workloads.map(|workload| (workload.name, workload.record())).chain(recorded).collect()
}

/// Run with `REFRAIN_UPDATE_GRAPHS=1` to rewrite the files.
#[test]
fn they_are_current() {
    let graphs = all();
    let without_lines = |stage, g: &Graph| Dump::new(stage).source_lines(false).render(g).unwrap();
    for (name, g) in &graphs {
        let path = format!("graphs/{name}.rfn");
        let summary_path = format!("graphs/{name}.plan.txt");
        let summary = |g| without_lines(Stage::Plan, g).split("\n\n").next().unwrap().to_owned() + "\n";
        if std::env::var_os("REFRAIN_UPDATE_GRAPHS").is_some() {
            // The examples and the benchmarks are modules here, so rustc gives their paths relative to this folder.
            let text =
                Dump::new(Stage::Graph).render(g).unwrap().replace("tests/api/../../", "").replace("examples/../", "");
            std::fs::write(&path, text).and_then(|()| std::fs::write(&summary_path, summary(g))).unwrap();
        }
        let saved = Graph::load(&path).unwrap();
        assert!(
            without_lines(Stage::Graph, &saved) == without_lines(Stage::Graph, g),
            "{path} is stale; see graphs/README.md"
        );
        assert_eq!(
            std::fs::read_to_string(&summary_path).unwrap(),
            summary(g),
            "{summary_path} is stale; see graphs/README.md"
        );
        assert_eq!(summary(&saved), summary(g), "{path} has another plan than what it was saved from");
    }
    assert_eq!(std::fs::read_dir("graphs").unwrap().count(), 1 + 2 * graphs.len(), "graphs/ holds a stray file");
}
