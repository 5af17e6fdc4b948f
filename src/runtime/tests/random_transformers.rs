//! Random transformer blocks with all their gradients, which reach the kernels that other random graphs are too small for.

use std::collections::BTreeMap;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::large_steps::{
    compared_as, has_clusters, has_wgmma, noise, persistent, sequences, small_gpus, swaps_columns,
};
use super::random_graphs::config;
use super::{engine, random_topological_order};
use crate::base::DType;
use crate::codegen::generate_all;
use crate::compile::{AttentionPass, KernelSequence, OpWork, Plan, plan};
use crate::graph::{Coarse, Graph, Init, Mode, Op, Precision, Tensor, Var};
use crate::nn::{Attention, Rotary};

/// The first few cases all run. Of the others, those run that reach a new kernel, or all if `PROPTEST_CASES` asks for more.
const FIRST_CASES: u32 = 8;
const CASES: u32 = 96;

struct Block<'g> {
    g: &'g Graph,
    random: Rng,
    trained: Vec<Var<'g>>,
}

impl<'g> Block<'g> {
    fn one_of(&mut self, sizes: &[usize]) -> usize {
        sizes[self.random.usize(..sizes.len())]
    }

    fn param(&mut self, shape: &[usize], std: f64) -> Tensor<'g> {
        let name = format!("param{}", self.trained.len());
        self.trained.push(self.g.param(name, DType::F32, shape, Init::Normal { mean: 0.0, std }));
        self.trained[self.trained.len() - 1].get()
    }

    fn linear(&mut self, x: Tensor<'g>, outputs: usize, has_bias: bool) -> Tensor<'g> {
        let inputs = x.size(-1);
        let y = x.matmul(self.param(&[outputs, inputs], (inputs as f64).powf(-0.5)).t());
        if has_bias { y + self.param(&[outputs], 0.5).cast(y.dtype()) } else { y }
    }

    fn norm(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let scale = self.param(&[x.size(-1)], 0.2) + 1;
        if self.random.bool() {
            x.rms_norm(1e-5) * scale
        } else {
            x.layer_norm(1e-5) * scale + self.param(&[x.size(-1)], 0.2)
        }
    }

    fn attention(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let [length, width] = [x.size(1), x.size(2)];
        let heads = self.one_of(&[2, 4]);
        let has_bias = self.random.bool();
        // A bias of the keys would have a gradient of only rounding errors.
        let [q, k, v] = [has_bias, false, has_bias]
            .map(|has_bias| self.linear(x, width, has_bias).unflatten(2, (heads, width / heads)).transpose(1, 2));
        let rotates = self.random.bool();
        let [q, k] = [q, k].map(|x| if rotates { Rotary::new().apply(x, self.g.arange(length)) } else { x });
        let bias = (self.random.bool() && length <= 128).then(|| self.param(&[heads, length, length], 1.0));
        let rate = if self.random.bool() { 0.25 } else { 0.0 };
        let mixed = if self.random.bool() && length <= 128 {
            let scores = q.matmul(k.t()) / 4;
            bias.map_or(scores, |bias| scores + bias).softmax(-1).dropout(rate).matmul(v)
        } else {
            let attention = Attention::new().causal().dropout(rate);
            let attention = if length > 128 { attention.window(self.random.usize(2..length)) } else { attention };
            bias.map_or(attention, |bias| attention.mask(bias)).apply(q, k, v)
        };
        self.linear(mixed.transpose(1, 2).flatten(2), width, has_bias)
    }

    fn feed_forward(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let hidden = self.one_of(&[184, 256, 384]);
        let has_bias = self.random.usize(..4) > 0;
        let up = self.linear(x, hidden, has_bias);
        let active = match self.random.usize(..4) {
            0 => up.gelu(),
            1 => up.gelu_tanh(),
            2 => up.square() * 0.5,
            _ => up.silu() * self.linear(x, hidden, has_bias),
        };
        self.linear(active, x.size(-1), has_bias)
    }
}

fn record(seed: u64, has_16_bits: bool) -> Graph {
    let g = Graph::new();
    let mut block = Block { g: &g, random: Rng::with_seed(seed), trained: Vec::new() };
    let length = block.one_of(&[32, 61, 64, 128, 136, 200]);
    let shape = [if length >= 128 { 2 } else { block.one_of(&[4, 8]) }, length, block.one_of(&[64, 96, 128])];
    let precision = if block.random.usize(..4) == 0 { Precision::F16 } else { Precision::Bf16 };
    let precision = if has_16_bits { precision } else { Precision::Tf32 };
    let normalises_first = block.random.bool();
    let mut x = block.param(&shape, 1.0);
    for layer in [Block::attention, Block::feed_forward] {
        let input = if normalises_first { block.norm(x) } else { x };
        x += g.with_mode(Mode::Train, || g.with_precision(precision, || layer(&mut block, input)));
        x = if normalises_first { x } else { block.norm(x) };
    }
    // A softmax over all of an item has rows as long as a vocabulary's.
    let x = if block.random.bool() { x.flatten(1).log_softmax(-1).reshape(shape) } else { x };
    g.output("y", x);
    let grads = (x * noise(&g, "above", DType::F32, &shape)).sum_all().grads(&block.trained);
    grads.iter().enumerate().for_each(|(number, (_, gradient))| g.output(format!("gradient{number}"), gradient));
    g
}

/// Each kernel that some case has to reach, and whether this plan has it.
fn kernels(plan: &Plan) -> [(&'static str, bool); 11] {
    let has_sums = |sequence: &KernelSequence| !sequence.stages[0].summed_params().is_empty();
    let dag = &plan.trace.dag;
    let has_op = |name| dag.ids().any(|id| dag[id].op.name() == name);
    let attention = Vec::from_iter(plan.launches.iter().filter_map(|launch| match launch.work.op()? {
        OpWork::Attention(kernel) => Some(kernel),
        _ => None,
    }));
    let has_code = |text| generate_all(plan).into_iter().any(|(_, source)| source.code.contains(text));
    [
        ("persistent GEMM", !persistent(plan).is_empty()),
        ("persistent GEMM with sums", persistent(plan).into_iter().any(has_sums)),
        ("persistent GEMM with rotary", persistent(plan).into_iter().any(swaps_columns)),
        ("persistent GEMM in clusters", has_clusters(plan)),
        ("row with sums", sequences(plan).any(|sequence| sequence.gemm.is_none() && has_sums(sequence))),
        ("row in shared memory", has_code("staged_rows")),
        ("attention with all gradients", attention.iter().any(|kernel| kernel.pass == AttentionPass::Both)),
        ("attention with sums", attention.iter().any(|kernel| kernel.sums.contains(&true))),
        ("spans", dag.ids().any(|id| matches!(dag[id].op, Op::Coarse(Coarse::Attention(op)) if op.spanned))),
        ("gradient of a mask", has_op("attention_dmask")),
        ("fast function", has_op("fast_sigmoid") || has_op("fast_erf_plus_one")),
    ]
}

#[test]
fn blocks_keep_their_values_and_repeat_their_bits_in_any_order() {
    let reached = std::cell::RefCell::new(BTreeMap::new());
    let drawn = std::cell::Cell::new(0);
    let config = config(CASES);
    let first_cases = if config.cases > CASES { config.cases } else { FIRST_CASES };
    let outcome = TestRunner::new(config).run(&any::<u64>().no_shrink(), |seed| {
        let machine = small_gpus()[seed as usize % 2];
        let before = reached.borrow().clone();
        for (name, is_used) in kernels(&plan(&record(seed, true).trace().unwrap(), machine)) {
            *reached.borrow_mut().entry(name).or_insert(false) |= is_used;
        }
        if drawn.replace(drawn.get() + 1) >= first_cases && *reached.borrow() == before {
            return Ok(());
        }
        // The CPU can run a GPU's plan too, unless a library or attention has 16-bit operands in it.
        let is_on_gpu = engine().device().machine().gpu().is_some();
        let g = record(seed, is_on_gpu);
        compared_as(&g, if is_on_gpu { 0.04 } else { 1e-4 }, |trace| plan(trace, machine));
        let trace = g.trace().unwrap();
        let [first, second] = [1, 2].map(|order| {
            let engine = engine();
            engine.seed(1).unwrap();
            let plan = plan(&trace, machine);
            let order = random_topological_order(&plan, order);
            let run = engine.build(plan, Some(&order)).unwrap().replay().unwrap();
            Vec::from_iter(trace.outputs.iter().map(|(port, _)| run.vec::<f32>(&port.name).unwrap()))
        });
        prop_assert!(first == second);
        Ok(())
    });
    outcome.unwrap();
    assert!(!has_wgmma() || reached.borrow().values().all(|&is_used| is_used), "{reached:?}");
}
