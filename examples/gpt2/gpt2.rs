//! Loads GPT-2, fine-tunes it on a text file, saves it, and continues a prompt.
//!
//! Generation replays a graph for one token, which writes that token's row of the cache of keys and values.
//!
//! ```text
//! pip install huggingface_hub && hf download openai-community/gpt2 config.json model.safetensors --local-dir gpt2
//! cargo run --release --example gpt2 -- gpt2 [--text FILE] [--save FOLDER] [--prompt TEXT]
//! ```

#[allow(dead_code, reason = "it uses only `decode_text`")]
#[path = "../support/corpus.rs"]
mod corpus;
#[path = "../models/gpt2.rs"]
pub mod model;

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use refrain::nn::{Layer, Sampler};
use refrain::optim::{AdamW, LossScale, Optimizer, Schedule};
use refrain::{DType, Device, Engine, Grads, Graph, HostTensor, LoadOptions, Precision, SaveOptions, Target};
use serde::Deserialize;
use serde_json::{Value, json};
use tiktoken_rs::CoreBPE;

use self::model::{Config, Gpt2};

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

/// The token between documents, which is the last in the tokenizer's vocabulary.
const END_OF_TEXT: i64 = 50256;
/// How many of the likeliest tokens a sample is drawn from.
const TOP_K: usize = 50;
/// The held-out loss is the mean over this many batches of evenly spread windows.
const EVAL_BATCHES: usize = 8;
const MAX_LAYERS: usize = 1000;

#[derive(Clone, Copy, ValueEnum)]
enum MatmulPrecision {
    F32,
    Tf32,
    Bf16,
    F16,
}

/// Fine-tunes GPT-2 on a text, and continues a prompt
#[derive(Parser)]
struct Options {
    /// The folder of config.json and model.safetensors
    folder: PathBuf,
    /// A text file to fine-tune on, in UTF-8, or in UTF-16 with a byte-order mark
    #[arg(long)]
    text: Option<PathBuf>,
    /// Training steps [default: 200 on a GPU, 10 on the CPU]
    #[arg(long, value_parser = positive_count(), requires = "text")]
    steps: Option<usize>,
    /// Sequences in a step [default: 8 on a GPU, 2 on the CPU]
    #[arg(long, value_parser = positive_count(), requires = "text")]
    batch: Option<usize>,
    /// Tokens in a sequence [default: all that the model takes on a GPU, 128 on the CPU]
    #[arg(long, value_parser = positive_count(), requires = "text")]
    context: Option<usize>,
    /// The peak learning rate
    #[arg(long, default_value_t = 3e-5)]
    lr: f64,
    /// [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    precision: Option<MatmulPrecision>,
    /// A folder to write the model to, in the form in which it is read
    #[arg(long)]
    save: Option<PathBuf>,
    /// The text to continue
    #[arg(long, default_value = "To be, or not to be,")]
    prompt: String,
    /// The most tokens to add to it
    #[arg(long, default_value_t = 60)]
    tokens: usize,
    /// 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.8)]
    temperature: f64,
    /// A safetensors file for the tokens of the sample and their logits, from the cache and from one whole pass
    #[arg(long)]
    logits: Option<PathBuf>,
    /// Decides the batches and the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn positive_count() -> RangedU64ValueParser<usize> {
    (1..=u64::from(u32::MAX)).into()
}

struct Session {
    options: Options,
    engine: Engine,
    config: Config,
    model: Gpt2,
    precision: Precision,
    tokenizer: CoreBPE,
}

fn read(path: &Path) -> Fallible<Vec<u8>> {
    Ok(std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

impl Session {
    fn open(options: Options) -> Fallible<Self> {
        let path = options.folder.join("config.json");
        let weights = options.folder.join("model.safetensors");
        let not_gpt2 = |reason: String| format!("{} is not that of a GPT-2: {reason}", path.display());
        let settings: Value = serde_json::from_slice(&read(&path)?).map_err(|error| not_gpt2(error.to_string()))?;
        let config = Config::deserialize(&settings).map_err(|error| not_gpt2(error.to_string()))?;
        let required = [
            ("activation_function", json!("gelu_new")),
            ("layer_norm_epsilon", json!(1e-5)),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ];
        if let Some((key, value)) =
            required.iter().find(|(key, value)| settings.get(key).is_some_and(|found| found != value))
        {
            return Err(not_gpt2(format!("{key} is {}, not {value}", settings[key])).into());
        }
        if config.n_layer > MAX_LAYERS || config.n_embd > 1 << 20 {
            return Err(format!("{} has more than {MAX_LAYERS} layers, or a width above 2^20", path.display()).into());
        }
        let engine = Engine::new(Device::best()?)?;
        engine.seed(options.seed)?;
        // `transformers` saves with a prefix, which the published checkpoint lacks.
        let has_prefix = !HostTensor::load_some(&weights, |key| key == "transformer.ln_f.bias")?.is_empty();
        let key = move |name: &str| format!("{}{name}", if has_prefix { "transformer." } else { "" });
        let extra_layer = key(&format!("h.{}.ln_1.bias", config.n_layer));
        if !HostTensor::load_some(&weights, |key| key == extra_layer)?.is_empty() {
            return Err(format!(
                "{} has more than the {} layers of its config.json",
                weights.display(),
                config.n_layer
            )
            .into());
        }
        engine.load_with(&weights, &LoadOptions::new().rename(key).convert_floats())?;
        let precision = match options.precision {
            None if engine.device().target() == Target::Cpu => Precision::Strict,
            Some(MatmulPrecision::F32) => Precision::Strict,
            Some(MatmulPrecision::Tf32) => Precision::Tf32,
            Some(MatmulPrecision::Bf16) | None => Precision::Bf16,
            Some(MatmulPrecision::F16) => Precision::F16,
        };
        Ok(Self { options, engine, config, model: Gpt2::new(config), precision, tokenizer: tiktoken_rs::r50k_base()? })
    }

    fn encode(&self, text: &str) -> Vec<i64> {
        // The tokenizer's time grows with the square of a run of spaces or letters, so it gets bounded pieces.
        let pieces = text.split_inclusive('\n').flat_map(|mut line| {
            std::iter::from_fn(move || {
                let (piece, remainder) = line.split_at(line.floor_char_boundary(1 << 14));
                line = remainder;
                (!piece.is_empty()).then_some(piece)
            })
        });
        pieces.flat_map(|piece| self.tokenizer.encode_ordinary(piece)).map(i64::from).collect()
    }

    fn fine_tune(&self, file: &Path) -> Fallible {
        let Self { options, engine, model, .. } = self;
        let max_context = self.config.n_positions;
        let text = corpus::decode_text(&read(file)?).map_err(|reason| format!("{}: {reason}", file.display()))?;
        let tokens = self.encode(&text);
        let on_cpu = engine.device().target() == Target::Cpu;
        let steps = options.steps.unwrap_or(if on_cpu { 10 } else { 200 });
        let batch = options.batch.unwrap_or(if on_cpu { 2 } else { 8 });
        let context = options.context.unwrap_or(if on_cpu { max_context.min(128) } else { max_context });
        if context > max_context {
            return Err(format!("--context {context} is more than the model's {max_context} positions").into());
        }
        if tokens.len() <= context {
            return Err(
                format!("{} has {} tokens, and --context {context} needs more", file.display(), tokens.len()).into()
            );
        }
        // The last tenth is held out, if it fills a window.
        let held_out_len = if tokens.len() / 10 > context { tokens.len() / 10 } else { 0 };
        let (training, held_out) = tokens.split_at(tokens.len() - held_out_len);

        let capture = |trains: bool| {
            let g = Graph::new();
            let windows = g.input("windows", DType::I64, [batch, context + 1]);
            let loss = g
                .with_precision(self.precision, || model.forward(windows.slice(1, ..-1)))
                .cross_entropy(windows.slice(1, 1..));
            g.output("loss", loss);
            g.require_finite(loss);
            let update = |grads: Grads<'_>| {
                let g = grads.graph();
                let warm_up = steps as u64 / 10;
                let schedule = Schedule::cosine(options.lr, options.lr / 10.0, steps as u64 - warm_up).warm_up(warm_up);
                AdamW::new(schedule.rate(g, "schedule")).betas(0.9, 0.95).apply(grads.clip_norm(1.0));
            };
            match self.precision {
                _ if !trains => {}
                Precision::F16 => _ = LossScale::new().initial(1024.0).step(loss, update),
                _ => update(loss.param_grads()),
            }
            engine.capture(&g)
        };
        let mut train = capture(true)?;
        let mut evaluate = capture(false)?;
        let mut print_held_out_loss = || -> Fallible {
            let Some(start_count) = held_out.len().checked_sub(context) else { return Ok(()) };
            let mut sum = 0.0;
            for index in 0..EVAL_BATCHES {
                let starts =
                    (index * batch..(index + 1) * batch).map(|window| window * start_count / (EVAL_BATCHES * batch));
                evaluate.feed(
                    "windows",
                    &starts.flat_map(|start| &held_out[start..][..=context]).copied().collect::<Vec<_>>(),
                )?;
                sum += evaluate.replay()?.item::<f32>("loss")?;
            }
            Ok(writeln!(stdout(), "held-out loss {:.4}", sum / EVAL_BATCHES as f32)?)
        };

        writeln!(stdout(), "{} tokens, {steps} steps of {batch} x {context} on {}", tokens.len(), engine.device())?;
        print_held_out_loss()?;
        let mut random = fastrand::Rng::with_seed(options.seed);
        let started = Instant::now();
        for step in 1..=steps {
            let windows = (0..batch).flat_map(|_| &training[random.usize(..training.len() - context)..][..=context]);
            train.feed("windows", &windows.copied().collect::<Vec<_>>())?;
            let run = train.replay()?;
            if step % steps.div_ceil(10) == 0 {
                writeln!(stdout(), "step {step:>5}  loss {:.4}", run.item::<f32>("loss")?)?;
            }
        }
        engine.sync()?;
        writeln!(stdout(), "{:.1} ms a step", 1e3 * started.elapsed().as_secs_f64() / steps as f64)?;
        print_held_out_loss()
    }

    fn save(&self, folder: &Path) -> Fallible {
        // If nothing has been trained, this capture is what turns the loaded weights into the engine's variables.
        let g = Graph::new();
        _ = self.model.forward(g.input("tokens", DType::I64, [1, 1]));
        self.engine.capture(&g)?;
        let names: Vec<_> = g.params("").iter().map(|param| param.name()).collect();
        let only = SaveOptions::new().only(move |name| names.iter().any(|param| param == name));
        self.engine.save_with(folder.join("model.safetensors"), &only)?;
        let config = read(&self.options.folder.join("config.json"))?;
        let path = folder.join("config.json");
        if !std::fs::read(&path).is_ok_and(|existing| existing == config) {
            std::fs::write(&path, config).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        Ok(writeln!(stdout(), "saved {}", folder.display())?)
    }

    fn generate(&self, mut tokens: Vec<i64>) -> Fallible {
        let Self { options, engine, model, config, .. } = self;
        let prompt_len = tokens.len();
        let max_len = tokens.len().saturating_add(options.tokens).min(config.n_positions);
        let g = Graph::new();
        let token = g.scalar("token", DType::I64);
        let position = g.scalar("position", DType::I64);
        let logits = g.with_precision(self.precision, || model.next(token, position, max_len)).cast(DType::F32);
        let of_known_tokens = logits.slice(0, ..config.vocab_size.min(END_OF_TEXT as usize + 1));
        g.output("next", Sampler::new().temperature(options.temperature).top_k(TOP_K).sample(of_known_tokens));
        if options.logits.is_some() {
            g.output("logits", logits);
        }
        let mut step = engine.capture(&g)?;
        let mut runs = Vec::new();

        let started = Instant::now();
        while runs.len() < tokens.len() {
            let position = runs.len();
            step.set("token", tokens[position])?;
            step.set("position", position as i64)?;
            runs.push(step.replay()?);
            // The host waits for a launch only when it needs the next token, so the prompt's launches are just queued.
            if position + 1 == tokens.len() && tokens.len() < max_len {
                tokens.extend(Some(runs[position].item::<i64>("next")?).filter(|&next| next != END_OF_TEXT));
            }
        }
        let seconds_per_token = started.elapsed().as_secs_f64() / tokens.len() as f64;
        let ids = tokens.iter().map(|&token| token as u32);
        let bytes: Vec<u8> = self.tokenizer._decode_native_and_split(ids.collect()).flatten().collect();
        writeln!(
            stdout(),
            "\n{}\n\n{} new tokens, {:.2} ms a token",
            String::from_utf8_lossy(&bytes),
            tokens.len() - prompt_len,
            1e3 * seconds_per_token
        )?;

        let Some(file) = &options.logits else { return Ok(()) };
        let g = Graph::new();
        let shape = [tokens.len(), config.vocab_size];
        let whole = g.with_precision(self.precision, || model.forward(g.constant(&tokens, [1, tokens.len()])));
        g.output("logits", whole.cast(DType::F32));
        let cached = runs.iter().map(|run| run.vec::<f32>("logits")).collect::<refrain::Result<Vec<_>>>()?.concat();
        let tensors = [
            ("tokens", HostTensor::new(&tokens, tokens.len())?),
            ("cached", HostTensor::new(&cached, shape)?),
            ("whole", HostTensor::new(&engine.capture(&g)?.replay()?.vec::<f32>("logits")?, shape)?),
        ];
        Ok(HostTensor::save_all(file, &BTreeMap::from(tensors.map(|(key, tensor)| (key.to_owned(), tensor))))?)
    }
}

fn run(options: Options) -> Fallible {
    if !(options.lr > 0.0 && options.lr.is_finite()) {
        return Err(format!("--lr {} is not a positive number", options.lr).into());
    }
    if !(options.temperature >= 0.0 && options.temperature.is_finite()) {
        return Err(format!("--temperature {} is not a number of at least 0", options.temperature).into());
    }
    // A bad --save folder or --prompt is reported before the training that it would waste.
    if let Some(folder) = &options.save {
        std::fs::create_dir_all(folder).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    }
    let session = Session::open(options)?;
    let Session { options, config, .. } = &session;
    let prompt = session.encode(&session.options.prompt);
    if prompt.len() > config.n_positions {
        return Err(
            format!("the prompt has {} tokens, and the model takes {}", prompt.len(), config.n_positions).into()
        );
    }
    options.text.iter().try_for_each(|file| session.fine_tune(file))?;
    options.save.iter().try_for_each(|folder| session.save(folder))?;
    session.generate(if prompt.is_empty() { vec![END_OF_TEXT] } else { prompt })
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
