//! The optimizer, and its learning rate at each step.

use clap::ValueEnum;
use refrain::optim::{Adagrad, Adam, AdamW, Lion, Muon, Optimizer, RmsProp, Schedule, Sgd};
use refrain::{DType, Error, Grads, Tensor, Var};

use crate::{CommandError, CommandResult, note, short_list};

/// The scalar that holds the learning rate.
pub const LEARNING_RATE: &str = "train.lr";
/// The scope of the check that the gradients are finite.
pub const GRADIENT_CHECK: &str = "train.gradients";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OptimizerName {
    Adamw,
    Adam,
    Sgd,
    Rmsprop,
    Adagrad,
    /// It takes a rate 3 to 10 times below that of adamw
    Lion,
    /// Muon for the matrices and AdamW for the rest, at one rate, by `match_rms_adamw`
    Muon,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Optimizer")]
pub struct OptimizerArgs {
    /// Each has PyTorch's rule and defaults
    #[arg(long, value_enum, default_value = "adamw")]
    optimizer: OptimizerName,
    /// The learning rate, at its peak
    #[arg(long, default_value_t = 1e-3, value_parser = parse_non_negative)]
    lr: f64,
    /// How the rate falls to 0 by the last step
    #[arg(long, value_enum, default_value = "constant")]
    schedule: ScheduleName,
    /// The steps in which the rate first rises to its peak
    #[arg(long, value_name = "STEPS", default_value_t = 0)]
    warm_up: u64,
    /// [default: 0.01 for adamw, 0.1 for muon's matrices, and else 0]
    #[arg(long, value_parser = parse_non_negative)]
    weight_decay: Option<f64>,
    /// For sgd, rmsprop and muon [default: 0.95 for muon, and else none]
    #[arg(long, value_parser = super::parse_fraction)]
    momentum: Option<f64>,
    /// With muon, give the matrices whose names start with this to AdamW, as suits embeddings and the output layer
    #[arg(long, value_name = "PREFIX")]
    adamw_for: Vec<String>,
    /// Scale the gradients down to this norm
    #[arg(long, value_name = "NORM", value_parser = parse_non_negative)]
    clip_norm: Option<f64>,
}

fn parse_non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..f64::INFINITY).contains(x)).ok_or("expected a finite number of 0 or more")
}

impl OptimizerArgs {
    pub fn schedule(&self, steps: u64) -> Schedule {
        let decay_steps = steps.saturating_sub(self.warm_up);
        let schedule = match self.schedule {
            ScheduleName::Constant => Schedule::constant(self.lr),
            ScheduleName::Linear => Schedule::linear(self.lr, 0.0, decay_steps),
            ScheduleName::Cosine => Schedule::cosine(self.lr, 0.0, decay_steps),
        };
        schedule.warm_up(self.warm_up)
    }

    /// Records one optimizer step for `loss`, and returns the parameters that it updates.
    pub fn record<'g>(&self, loss: Tensor<'g>, ranks: usize) -> CommandResult<Vec<Var<'g>>> {
        let has_momentum = [OptimizerName::Sgd, OptimizerName::Rmsprop, OptimizerName::Muon].contains(&self.optimizer);
        if self.momentum.is_some() && !has_momentum {
            return Err(CommandError::Misuse("--momentum needs --optimizer sgd, rmsprop or muon".to_owned()));
        }
        if !self.adamw_for.is_empty() && self.optimizer != OptimizerName::Muon {
            return Err(CommandError::Misuse("--adamw-for needs --optimizer muon".to_owned()));
        }
        let rate = loss.graph().scalar(LEARNING_RATE, DType::F64);
        let grads = loss.param_grads();
        if let Err(Error::NoGradient { .. }) = loss.graph().check() {
            return Err(CommandError::Misuse(
                "the loss depends on no parameter, or only on those of --freeze; --unfreeze NAME trains a constant"
                    .to_owned(),
            ));
        }
        // A bad gradient has to fail its own step, or only the ruined weights would be left to diagnose.
        let g = loss.graph();
        g.scope(GRADIENT_CHECK, || {
            // Times zero, a gradient is NaN just where it is not finite, and its square cannot overflow.
            g.require_finite(loss.isfinite().if_else(grads.map(|_, gradient| gradient * 0.0).norm(), 0));
        });
        let params = grads.iter().map(|(param, _)| param).collect();
        let grads = if ranks > 1 { grads.all_reduce() } else { grads };
        let grads = self.clip_norm.map(|limit| grads.clip_norm(limit)).unwrap_or(grads);
        let decay = self.weight_decay.unwrap_or(0.0);
        let momentum = self.momentum.unwrap_or(0.0);
        let adamw = AdamW::new(rate).weight_decay(self.weight_decay.unwrap_or(0.01));
        match self.optimizer {
            OptimizerName::Adamw => adamw.apply(grads),
            OptimizerName::Adam => Adam::new(rate).weight_decay(decay).apply(grads),
            OptimizerName::Sgd => Sgd::new(rate).weight_decay(decay).momentum(momentum).apply(grads),
            OptimizerName::Rmsprop => RmsProp::new(rate).weight_decay(decay).momentum(momentum).apply(grads),
            OptimizerName::Adagrad => Adagrad::new(rate).weight_decay(decay).apply(grads),
            OptimizerName::Lion => Lion::new(rate).weight_decay(decay).apply(grads),
            OptimizerName::Muon => {
                let (matrices, others) = self.split_for_muon(&grads)?;
                let muon = Muon::new(rate).match_rms_adamw().momentum(self.momentum.unwrap_or(0.95));
                muon.weight_decay(self.weight_decay.unwrap_or(0.1)).apply(matrices);
                adamw.apply(others);
            }
        }
        Ok(params)
    }

    /// The gradients for Muon, and those for AdamW.
    fn split_for_muon<'g>(&self, grads: &Grads<'g>) -> CommandResult<(Grads<'g>, Grads<'g>)> {
        let mut excluded = Vec::new();
        for prefix in &self.adamw_for {
            let params = grads.graph().params(prefix);
            if params.is_empty() {
                return Err(CommandError::Misuse(format!("no trained weight starts with {prefix:?} of --adamw-for")));
            }
            excluded.extend(params.into_iter().map(Var::name));
        }
        let (matrices, others) = grads.partition(|param| param.shape().len() == 2 && !excluded.contains(&param.name()));
        let names = short_list(matrices.iter().map(|(param, _)| format!("{:?}", param.name())));
        if names.is_empty() {
            return Err(CommandError::Misuse(
                "no weight of two axes is left for muon; use --optimizer adamw".to_owned(),
            ));
        }
        note(format!(
            "Muon trains {names}, and AdamW any others; --adamw-for PREFIX moves an embedding or a head there"
        ));
        Ok((matrices, others))
    }
}
