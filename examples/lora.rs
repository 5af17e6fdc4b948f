//! LoRA fine-tuning. A small GPT first learns to repeat a list of digits. With its weights frozen,
//! low-rank adapters then teach it to reverse the list, and they are saved on their own.

#[path = "models/gpt.rs"]
pub mod gpt;

use std::error::Error;

use refrain::nn::{Layer, Linear};
use refrain::optim::{AdamW, Optimizer};
use refrain::{DType, Device, Engine, Graph, Init, Mode, SaveOptions, Tensor};

use self::gpt::{Gpt, Sizes};

const DIGITS: usize = 6;
const BATCH: usize = 32;

/// A linear layer plus a correction of low rank, which starts at zero.
struct Lora {
    base: Linear,
    down: Linear,
    up: Linear,
}

impl Layer for Lora {
    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.base.forward(x) + 2.0 * self.up.forward(self.down.forward(x.dropout(0.05)))
    }
}

/// The GPT with an adapter on each projection. The names of the adapters start with `lora.`.
pub fn adapted(sizes: Sizes, rank: usize, dtype: DType) -> Gpt {
    Gpt::with_projections(sizes, dtype, &|name, inputs, outputs| {
        let linear = |part, inputs, outputs| Linear::new(format!("lora.{name}.{part}"), inputs, outputs).dtype(dtype);
        let up = linear("up", rank, outputs).init(Init::Zeros);
        Box::new(Lora {
            base: Linear::new(&name, inputs, outputs).dtype(dtype),
            down: linear("down", inputs, rank).no_bias(),
            // A bias on the keys has no effect, so Adam would follow only the rounding errors of its gradient.
            up: if name.ends_with("qkv") { up.no_bias() } else { up.bias_init(Init::Zeros) },
        })
    })
}

/// The loss on the answers, for a batch whose rows are a list followed by its answer.
fn record_loss<'g>(g: &'g Graph, model: &Gpt, mode: Mode, batch: usize) -> Tensor<'g> {
    let rows = g.input("rows", DType::I64, [batch, 2 * DIGITS]);
    let logits = g.with_mode(mode, || model.forward(rows.slice(1, ..-1)));
    let loss = logits.slice(1, DIGITS - 1..).cross_entropy(rows.slice(1, DIGITS..));
    g.output("loss", loss);
    loss
}

pub fn record_tuning(g: &Graph, model: &Gpt, batch: usize) {
    let loss = record_loss(g, model, Mode::Train, batch);
    g.freeze(g.params("").iter().filter(|param| !param.name().starts_with("lora.")));
    let grads = loss.param_grads();
    g.output("norm", grads.norm());
    let (matrices, biases) = grads.clip_norm(1.0).partition(|param| param.shape().len() == 2);
    AdamW::new(1e-2).weight_decay(0.1).apply(matrices);
    AdamW::new(1e-2).weight_decay(0.0).apply(biases);
}

/// Lists whose digits sum to a multiple of 10 are held out.
fn rows(random: &mut fastrand::Rng, count: usize, reversed: bool, held_out: bool) -> Vec<i64> {
    let lists = std::iter::repeat_with(|| [(); DIGITS].map(|()| random.i64(0..10)));
    let lists = lists.filter(|list| (list.iter().sum::<i64>() % 10 == 0) == held_out).take(count);
    lists
        .flat_map(|list| [list, std::array::from_fn(|i| list[if reversed { DIGITS - 1 - i } else { i }])])
        .flatten()
        .collect()
}

fn held_out_loss(engine: &Engine, model: &Gpt) -> refrain::Result<f32> {
    let g = Graph::new();
    _ = record_loss(&g, model, Mode::Eval, 512);
    let mut evaluate = engine.capture(&g)?;
    evaluate.feed("rows", &rows(&mut fastrand::Rng::with_seed(1), 512, true, true))?;
    evaluate.replay()?.item("loss")
}

fn main() -> Result<(), Box<dyn Error>> {
    let sizes = Sizes { vocab: 10, width: 64, layers: 2, heads: 4, context: 2 * DIGITS };
    let engine = Engine::new(Device::best()?)?;
    let folder = tempfile::tempdir()?;
    let mut random = fastrand::Rng::with_seed(0);
    let [base_file, adapter_file] =
        ["base", "adapters"].map(|name| folder.path().join(name).with_extension("safetensors"));

    let g = Graph::new();
    AdamW::new(2e-3).name("pretraining").minimize(record_loss(&g, &Gpt::new(sizes, DType::F32), Mode::Train, BATCH));
    let mut pretrain = engine.capture(&g)?;
    for _ in 0..200 {
        pretrain.feed("rows", &rows(&mut random, BATCH, false, false))?;
        pretrain.replay()?;
    }
    engine.save_with(&base_file, &SaveOptions::new().only(|name| !name.starts_with("pretraining.")))?;

    let g = Graph::new();
    let model = adapted(sizes, 4, DType::F32);
    record_tuning(&g, &model, BATCH);
    let mut tune = engine.capture(&g)?;
    let before = held_out_loss(&engine, &model)?;
    for step in 1..=300 {
        tune.feed("rows", &rows(&mut random, BATCH, true, false))?;
        let run = tune.replay()?;
        if step % 50 == 0 {
            println!(
                "step {step:>3}  loss {:.4}  gradient norm {:.3}",
                run.item::<f32>("loss")?,
                run.item::<f32>("norm")?
            );
        }
    }
    engine.save_with(&adapter_file, &SaveOptions::new().only(|name| name.starts_with("lora.")))?;

    // The base as it was before the tuning, and the adapters, are all that a new engine needs.
    let deployed = Engine::new(Device::best()?)?;
    deployed.load(&base_file)?;
    deployed.load(&adapter_file)?;
    let after = held_out_loss(&deployed, &model)?;
    println!(
        "{} bytes of adapters for {} of base weights",
        adapter_file.metadata()?.len(),
        base_file.metadata()?.len()
    );
    println!("held-out loss {before:.4} before, {after:.4} after");
    if after < before / 10.0 { Ok(()) } else { Err("the held-out loss has not fallen to a tenth".into()) }
}
