//! A character-level LSTM over sentences of different lengths: numbers, spelled out in English.
//!
//! Batches are padded to a multiple of 16 characters, and each such length gets a step of its own. A
//! loader thread fills pinned buffers while the device trains.

use std::collections::HashMap;
use std::error::Error;
use std::sync::mpsc;

use refrain::nn::{CrossEntropy, Embedding, Layer, Lstm};
use refrain::optim::{Adam, Optimizer};
use refrain::{DType, Device, Engine, Graph, Init, Pinned, StepCache, Tensor};

/// The first character is padding, and the second starts and ends a sentence.
const ALPHABET: &str = "_. abcdefghijklmnopqrstuvwxyz";
const PADDING: i64 = 0;
const BUCKET: usize = 16;
const BATCH: usize = 64;

pub struct Model {
    embed: Embedding,
    lstm: Lstm,
}

impl Model {
    pub fn new(width: usize, dtype: DType) -> Self {
        Self {
            embed: Embedding::new("embed", ALPHABET.len(), width)
                .init(Init::Normal { mean: 0.0, std: 0.3 })
                .dtype(dtype),
            lstm: Lstm::new("lstm", width, width).dtype(dtype),
        }
    }

    /// The logits and the labels of a batch. The output layer's weight is tied to the embedding.
    fn record<'g>(&self, g: &'g Graph, shape: &[usize]) -> (Tensor<'g>, Tensor<'g>) {
        let tokens = g.input("tokens", DType::I64, shape);
        let states = self.lstm.forward(self.embed.forward(tokens.slice(1, ..-1)));
        (states.matmul(self.embed.weight(g).get().t()), tokens.slice(1, 1..))
    }

    pub fn record_training(&self, g: &Graph, shape: &[usize]) {
        let (logits, labels) = self.record(g, shape);
        let loss = CrossEntropy::new().ignore(PADDING).smoothing(0.05).mean(logits, labels);
        Adam::new(g.scalar("lr", DType::F64)).apply(loss.param_grads().clip_norm(1.0));
        g.output("loss", loss);
    }
}

fn spell(number: usize) -> String {
    const SMALL: &str = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen \
        fifteen sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety";
    let word = |index: usize| SMALL.split(' ').nth(index).unwrap_or_default().to_owned();
    let (head, rest) = match number {
        0..20 => (word(number), 0),
        20..100 => (word(18 + number / 10), number % 10),
        100..1000 => (word(number / 100) + " hundred", number % 100),
        _ => (spell(number / 1000) + " thousand", number % 1000),
    };
    if rest == 0 { head } else { format!("{head} {}", spell(rest)) }
}

/// Starts a thread that sends `count` batches. Numbers that are multiples of 11 are held out.
fn load(engine: &Engine, count: usize, held_out: bool) -> mpsc::Receiver<refrain::Result<Pinned<i64>>> {
    let engine = engine.clone();
    let (sender, batches) = mpsc::sync_channel(4);
    let fill = move |sentences: Vec<String>, length: usize| {
        let mut batch = engine.pinned::<i64>([BATCH, length])?;
        for (row, sentence) in batch.as_mut_slice()?.chunks_mut(length).zip(sentences) {
            row.iter_mut()
                .zip(sentence.chars().flat_map(|c| ALPHABET.find(c)))
                .for_each(|(slot, token)| *slot = token as i64);
        }
        Ok(batch)
    };
    std::thread::spawn(move || {
        let mut random = fastrand::Rng::with_seed(0);
        let mut buckets = HashMap::<usize, Vec<String>>::new();
        let numbers = std::iter::repeat_with(|| 10_f64.powf(6.0 * random.f64()) as usize);
        let full = numbers.filter(|number| number.is_multiple_of(11) == held_out).filter_map(|number| {
            let sentence = format!(".{}.", spell(number));
            let length = sentence.len().next_multiple_of(BUCKET);
            let bucket = buckets.entry(length).or_default();
            bucket.push(sentence);
            (bucket.len() == BATCH).then(|| fill(std::mem::take(bucket), length))
        });
        // A send fails only if the trainer has stopped.
        _ = full.take(count).try_for_each(|batch| sender.send(batch));
    });
    batches
}

fn main() -> Result<(), Box<dyn Error>> {
    const STEPS: usize = 300;
    let engine = Engine::new(Device::best()?)?;
    let model = Model::new(48, DType::F32);
    let mut train = StepCache::new(&engine, 8, |g, &length| model.record_training(g, &[BATCH, length]));
    let mut evaluate = StepCache::new(&engine, 8, |g, &length| {
        let (logits, labels) = model.record(g, &[BATCH, length]);
        g.output("nats", CrossEntropy::new().ignore(PADDING).each(logits, labels).sum_all());
        g.output("labels", labels.ne(PADDING).cast(DType::F32).sum_all());
    });
    let mut held_out_loss = || -> refrain::Result<f32> {
        let mut nats = 0.0;
        let mut labels = 0.0;
        for batch in load(&engine, 20, true) {
            let batch = batch?;
            let step = evaluate.get(batch.shape()[1])?;
            step.feed_pinned("tokens", &batch)?;
            let run = step.replay()?;
            nats += run.item::<f32>("nats")?;
            labels += run.item::<f32>("labels")?;
        }
        Ok(nats / labels)
    };

    let before = held_out_loss()?;
    for (i, batch) in (1..).zip(load(&engine, STEPS, false)) {
        let batch = batch?;
        train.set("lr", 0.02 * (1.0 - i as f64 / STEPS as f64))?;
        let step = train.get(batch.shape()[1])?;
        step.feed_pinned("tokens", &batch)?;
        let run = step.replay()?;
        if i % 50 == 0 {
            println!("step {i:>3}  length {:>2}  loss {:.4}", batch.shape()[1], run.item::<f32>("loss")?);
        }
    }
    let after = held_out_loss()?;
    println!("held-out loss {before:.4} before, {after:.4} after, in nats a character");
    if after < before / 4.0 { Ok(()) } else { Err("the held-out loss has not fallen to a quarter".into()) }
}
