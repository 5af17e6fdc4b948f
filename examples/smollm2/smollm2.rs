//! Loads SmolLM2, fine-tunes it on the packed paragraphs of a text, and continues a prompt until the stop token.
//!
//! One graph trains on paragraphs of any lengths. All new tokens come from one launch, in a loop that the device ends.
//!
//! ```text
//! pip install huggingface_hub
//! hf download HuggingFaceTB/SmolLM2-135M config.json tokenizer.json model.safetensors --local-dir smollm2
//! cargo run --release --example smollm2 -- smollm2 [--text FILE] [--prompt TEXT]
//! ```

#[allow(dead_code, reason = "it uses only `decode_text`")]
#[path = "../support/corpus.rs"]
mod corpus;
#[allow(dead_code, reason = "its sizes come from a file")]
#[path = "../support/llama.rs"]
mod llama;
mod tokenizer;

use std::error::Error;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::{Parser, value_parser};
use refrain::nn::{Attention, Packed, Sampler};
use refrain::optim::{AdamW, Optimizer, Schedule};
use refrain::{DType, Device, Engine, Graph, LoadOptions, Precision, Target};
use serde::Deserialize;

use self::llama::Llama;
use self::tokenizer::Tokenizer;

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

/// Fine-tunes SmolLM2 on a text, and continues a prompt
#[derive(Parser)]
struct Options {
    /// The folder of config.json, tokenizer.json and model.safetensors
    folder: PathBuf,
    /// A text file to fine-tune on. Each paragraph is a document, and ends with the stop token
    #[arg(long)]
    text: Option<PathBuf>,
    /// Training steps [default: 100 on a GPU, 10 on the CPU]
    #[arg(long, value_parser = value_parser!(u32).range(1..), requires = "text")]
    steps: Option<u32>,
    /// The text to continue
    #[arg(long, default_value = "The capital of France is")]
    prompt: String,
    /// The most tokens to add to it
    #[arg(long, default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    tokens: u16,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.8)]
    temperature: f64,
    /// Draws from the likeliest tokens that have this probability together
    #[arg(long, default_value_t = 0.9)]
    top_p: f64,
    /// Multiplies in f32 on a GPU too, and not in bf16
    #[arg(long)]
    f32: bool,
    /// Decides the order of the paragraphs, and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

/// The part of `config.json` that is needed. Its types bound the model's size.
#[derive(Deserialize)]
struct Config {
    #[serde(rename = "model_type")]
    _model_type: ModelType,
    #[serde(rename = "hidden_act")]
    _activation: Activation,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    vocab_size: u32,
    hidden_size: std::num::NonZeroU16,
    intermediate_size: u16,
    num_hidden_layers: u8,
    num_attention_heads: std::num::NonZeroU8,
    num_key_value_heads: u8,
    rope_theta: Option<f64>,
    /// Where transformers 5 saves the same.
    rope_parameters: Option<Rope>,
    #[serde(default, rename = "rope_scaling")]
    _no_scaling: (),
    rms_norm_eps: f64,
    tie_word_embeddings: bool,
    eos_token_id: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ModelType {
    Llama,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    Silu,
}

#[derive(Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Rope {
    Default { rope_theta: f64 },
}

struct Session {
    options: Options,
    engine: Engine,
    model: Llama,
    precision: Precision,
    tokenizer: Tokenizer,
    stop: i64,
}

/// Reads a file, and names it in any error.
fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Fallible<T>) -> Fallible<T> {
    let parsed = std::fs::read(path).map_err(Into::into).and_then(|bytes| parse(&bytes));
    Ok(parsed.map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

impl Session {
    fn open(options: Options) -> Fallible<Self> {
        let config: Config = read(&options.folder.join("config.json"), |bytes| Ok(serde_json::from_slice(bytes)?))?;
        let tokenizer = read(&options.folder.join("tokenizer.json"), Tokenizer::new)?;
        if config.attention_bias || config.mlp_bias {
            return Err("config.json asks for biases, which this model lacks".into());
        }
        let rope_base = config.rope_parameters.map(|Rope::Default { rope_theta }| rope_theta);
        let model = Llama {
            vocab: config.vocab_size as usize,
            width: config.hidden_size.get().into(),
            hidden: config.intermediate_size.into(),
            layers: config.num_hidden_layers.into(),
            heads: config.num_attention_heads.get().into(),
            key_heads: config.num_key_value_heads.into(),
            rope_base: rope_base.or(config.rope_theta).ok_or("config.json has no rope_theta")?,
            norm_eps: config.rms_norm_eps,
            is_tied: config.tie_word_embeddings,
            recomputes: false,
            dtype: DType::F32,
        };
        let engine = Engine::new(Device::best()?)?;
        engine.seed(options.seed)?;
        engine.load_with(options.folder.join("model.safetensors"), &LoadOptions::new().convert_floats())?;
        let is_exact = options.f32 || engine.device().target() == Target::Cpu;
        let precision = if is_exact { Precision::Strict } else { Precision::Bf16 };
        Ok(Self { options, engine, model, precision, tokenizer, stop: config.eos_token_id })
    }

    fn fine_tune(&self, file: &Path) -> Fallible {
        let text = read(file, |bytes| Ok(corpus::decode_text(bytes)?))?.replace("\r\n", "\n").replace('\r', "\n");
        let lines = Vec::from_iter(text.lines().map(str::trim_end));
        let paragraphs = lines.split(|line| line.is_empty()).filter(|lines| !lines.is_empty());
        let mut documents = Vec::from_iter(
            paragraphs.map(|lines| [self.tokenizer.encode(&lines.join("\n")), vec![self.stop]].concat()),
        );
        fastrand::Rng::with_seed(self.options.seed).shuffle(&mut documents);
        let (shape, steps) =
            if self.engine.device().target() == Target::Cpu { ([1, 256], 10) } else { ([8, 1024], 100) };
        let steps = self.options.steps.unwrap_or(steps);
        let batches = Packed::batches(&documents, shape)?;
        if batches.is_empty() {
            return Err(format!("{} has no text", file.display()).into());
        }

        let g = Graph::new();
        let names = ["tokens", "targets", "positions", "segments"];
        let [tokens, targets, positions, segments] = names.map(|name| g.input(name, DType::I64, shape));
        let attention = Attention::new().causal().segments(segments);
        let loss = g
            .with_precision(self.precision, || self.model.logits_with(tokens, positions, attention))
            .cross_entropy(targets);
        g.output("loss", loss);
        g.require_finite(loss);
        let rate = Schedule::cosine(1e-4, 1e-5, steps.into()).rate(&g, "schedule");
        AdamW::new(rate).betas(0.9, 0.95).apply(loss.param_grads().clip_norm(1.0));
        let mut train = self.engine.capture(&g)?;

        writeln!(
            stdout(),
            "{} paragraphs in {} batches of {shape:?} on {}",
            documents.len(),
            batches.len(),
            self.engine.device()
        )?;
        let started = Instant::now();
        for (step, batch) in (1..=steps).zip(batches.iter().cycle()) {
            let fields = [&batch.tokens, &batch.targets, &batch.positions, &batch.segments];
            names.into_iter().zip(fields).try_for_each(|(name, values)| train.feed(name, values))?;
            let run = train.replay()?;
            if step % steps.div_ceil(10) == 0 {
                writeln!(stdout(), "step {step:>5}  loss {:.4}", run.item::<f32>("loss")?)?;
            }
        }
        self.engine.sync()?;
        Ok(writeln!(stdout(), "{:.1} ms a step", 1e3 * started.elapsed().as_secs_f64() / f64::from(steps))?)
    }

    fn generate(&self) -> Fallible {
        let Self { options, engine, model, precision, stop, .. } = self;
        let prompt = self.tokenizer.encode(&options.prompt);
        let (&last, earlier) = prompt.split_last().unwrap_or((stop, &[]));
        let most = usize::from(options.tokens);
        let capacity = earlier.len() + most;
        if !earlier.is_empty() {
            // This fills the cache. Nothing uses the logits, so they are not computed.
            let g = Graph::new();
            let tokens = g.constant(earlier, [1, earlier.len()]);
            _ = g.with_precision(*precision, || model.continued(tokens, g.zeros(DType::I64, [1]), capacity));
            engine.capture(&g)?.replay()?.wait()?;
        }

        let g = Graph::new();
        let sampler = Sampler::new().temperature(options.temperature).top_p(options.top_p);
        let first = (g.zeros(DType::I64, [1]), g.full(DType::I64, [1, 1], last), g.zeros(DType::I64, [1, most]));
        let (count, _, tokens) = g.while_loop(
            most,
            first,
            |&(count, token, _)| count.eq(0) | token.ne(*stop),
            |(count, token, tokens)| {
                let logits =
                    g.with_precision(*precision, || model.continued(token, count + earlier.len() as i64, capacity));
                let next = sampler.sample(logits);
                (count + 1, next, tokens.slice_scatter(next, 1, count))
            },
        );
        g.output("count", count);
        g.output("tokens", tokens);
        let mut step = engine.capture(&g)?;
        let started = Instant::now();
        let run = step.replay()?;
        let tokens = &run.vec::<i64>("tokens")?[..run.item::<i64>("count")? as usize];
        let milliseconds = 1e3 * started.elapsed().as_secs_f64() / tokens.len() as f64;
        let (text, ending) =
            tokens.strip_suffix(&[*stop]).map_or((tokens, "the limit"), |text| (text, "the stop token"));
        let text = self.tokenizer.decode(&[&prompt, text].concat());
        Ok(writeln!(stdout(), "\n{text}\n\n{} tokens until {ending}, {milliseconds:.2} ms each", tokens.len())?)
    }
}

fn run(options: Options) -> Fallible {
    // These are reported before the training that they would waste.
    if !((0.0..f64::INFINITY).contains(&options.temperature) && (0.0..=1.0).contains(&options.top_p)) {
        return Err("--temperature has to be finite and at least 0, and --top-p from 0 to 1".into());
    }
    let session = Session::open(options)?;
    session.options.text.iter().try_for_each(|file| session.fine_tune(file))?;
    session.generate()
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
