//! Records a random graph, one op for each seed.
//!
//! Most values are *exact*: every correct implementation gives the same bits for them, because they
//! come from IEEE's basic operations, or from sums of small multiples of a quarter. Only those meet
//! comparisons, indices and variables, so a rounding error can never flip a result. In `f64`, graphs
//! also hold smooth ops and gradients, which are compared within a tolerance.

use std::collections::HashMap;

use fastrand::Rng;

use crate::base::DType;
use crate::graph::{Graph, Init, Mode, Precision, Tensor, Var};
use crate::nn::Attention;

const MAX_ELEMENTS: usize = 80_000;

#[derive(Clone, Copy)]
pub struct GeneratedItem<'g> {
    pub tensor: Tensor<'g>,
    pub exact: bool,
}

pub struct GraphGenerator<'g> {
    pub g: &'g Graph,
    pub float: DType,
    pub random: Rng,
    items: Vec<GeneratedItem<'g>>,
    variables: Vec<Var<'g>>,
    /// The tensors that a gradient may be taken with respect to.
    grad_sources: Vec<Tensor<'g>>,
    name_count: usize,
    /// Whether each output is exact.
    outputs: HashMap<String, bool>,
}

/// Returns whether each output is exact.
pub fn record(g: &Graph, float: DType, seeds: &[u64]) -> HashMap<String, bool> {
    let mut generator = GraphGenerator {
        g,
        float,
        random: Rng::with_seed(0),
        items: vec![],
        variables: vec![],
        grad_sources: vec![],
        name_count: 0,
        outputs: HashMap::new(),
    };
    // Operands of matmuls are small multiples of a quarter, which TF32 holds exactly.
    let precision = if seeds[0].is_multiple_of(4) { Precision::Strict } else { Precision::Tf32 };
    g.with_precision(precision, || generator.extend(seeds));
    generator.outputs
}

/// Casts both to one type. An inexact value keeps its type, since a cast could turn a tiny rounding error into a whole
/// unit of the new type.
fn to_common_dtype<'g>(x: Tensor<'g>, other: GeneratedItem<'g>) -> [Tensor<'g>; 2] {
    let dtype = if other.exact { x.dtype() } else { other.tensor.dtype() };
    [x.cast(dtype), other.tensor.cast(dtype)]
}

impl<'g> GraphGenerator<'g> {
    fn extend(&mut self, mut seeds: &[u64]) {
        while let Some((&seed, later_seeds)) = seeds.split_first() {
            self.random = Rng::with_seed(seed);
            seeds = later_seeds;
            if !seeds.is_empty() && self.chance(10) {
                let (inside, after) = seeds.split_at(self.random.usize(1..=seeds.len().min(12)));
                self.when_block(inside);
                seeds = after;
                continue;
            }
            if !seeds.is_empty() && self.chance(8) {
                let (inside, after) = seeds.split_at(self.random.usize(1..=seeds.len().min(12)));
                self.g.recompute(|| self.extend(inside));
                seeds = after;
                continue;
            }
            let item = self.next();
            if item.tensor.numel() <= MAX_ELEMENTS && item.tensor.ndim() <= 5 {
                self.items.push(item);
            }
            if seeds.is_empty() || self.chance(4) {
                let name = self.name();
                self.g.output(&name, item.tensor);
                self.outputs.insert(name, item.exact);
            }
        }
    }

    /// A `when` block, whose condition is an input, a variable that changes, or computed.
    fn when_block(&mut self, seeds: &[u64]) {
        let g = self.g;
        let name = self.name();
        let condition = match (self.random.usize(..4), self.pick(|item| item.exact)) {
            (0, _) => {
                let flag = g.state("flag", DType::Bool, [], Init::Constant(1.0));
                let before = flag.get();
                flag.set(!before);
                before
            }
            (1, Some(item)) => self.bounded(item).sum_all().ge(0),
            _ => g.scalar(name, DType::F32).gt(-1),
        };
        // Updates outside the block that read the same variables have to share kernels with its own.
        for variable in self.variables.clone() {
            if self.chance(3) {
                g.state(self.name(), variable.dtype(), variable.shape(), Init::Zeros).set(variable);
            }
        }
        let items = self.items.len();
        let grad_sources = self.grad_sources.len();
        g.when(condition, || {
            self.extend(seeds);
            for _ in 0..self.random.usize(..4) {
                _ = self.pick(|item| item.exact).map(|item| self.update(item));
            }
        });
        self.items.truncate(items);
        self.grad_sources.truncate(grad_sources);
        self.items.extend(self.variables.last().map(|variable| GeneratedItem { tensor: variable.get(), exact: true }));
    }

    pub fn chance(&mut self, one_in: usize) -> bool {
        self.random.usize(..one_in) == 0
    }

    fn size(&mut self) -> usize {
        let sizes: &[usize] = match self.random.usize(..40) {
            0 => &[0],
            1 => &[1100, 2049, 2400, 9001, 16_384, 70_001],
            2..=6 => &[32, 33, 64, 100, 257, 300, 512],
            _ => &[1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12],
        };
        sizes[self.random.usize(..sizes.len())]
    }

    fn shape(&mut self) -> Vec<usize> {
        loop {
            let shape: Vec<_> = (0..[0, 1, 2, 2, 2, 3, 3, 4][self.random.usize(..8)]).map(|_| self.size()).collect();
            if shape.iter().map(|&size| size.max(1)).product::<usize>() <= MAX_ELEMENTS {
                return shape;
            }
        }
    }

    fn name(&mut self) -> String {
        self.name_count += 1;
        format!("leaf{}", self.name_count)
    }

    pub fn leaf(&mut self, shape: &[usize]) -> GeneratedItem<'g> {
        let g = self.g;
        let name = self.name();
        let count = shape.iter().product::<usize>();
        let dtype =
            if self.chance(6) { [DType::I32, DType::I64, DType::U8][self.random.usize(..3)] } else { self.float };
        let values: Vec<u8> = (0..count).map(|_| self.random.u8(..5)).collect();
        let tensor = match self.random.usize(..12) {
            0 => g.constant(&values, shape).cast(dtype),
            1 => g.full(dtype, shape, 2),
            2 => g.arange(count).reshape(shape).cast(dtype),
            3 => g.uniform(self.float, shape),
            4 => g.scalar(name, dtype).broadcast_to(shape),
            5..=7 => {
                self.variables.push(g.state(name, dtype, shape, Init::values(&values)));
                self.variables[self.variables.len() - 1].get()
            }
            _ => g.input(name, dtype, shape),
        };
        GeneratedItem { tensor, exact: true }
    }

    /// Mostly a recent item, so that the graph grows deep, and sometimes any, so that values have several users.
    fn pick(&mut self, wanted: impl Fn(&GeneratedItem<'g>) -> bool) -> Option<GeneratedItem<'g>> {
        let fitting: Vec<_> = self.items.iter().copied().filter(wanted).collect();
        let reach = if self.chance(3) { fitting.len() } else { fitting.len().min(2) };
        (reach > 0).then(|| fitting[fitting.len() - 1 - self.random.usize(..reach)])
    }

    /// An item of this shape, or of one that broadcasts to it.
    fn compatible_item(&mut self, shape: &[usize], broadcasts: bool) -> GeneratedItem<'g> {
        let count = shape.iter().product::<usize>();
        let fits = |item: &GeneratedItem<'_>| {
            broadcasts && crate::base::shape::broadcast(&item.tensor.shape(), shape).as_deref() == Some(shape)
        };
        match self.pick(|item| fits(item) || item.tensor.numel() == count) {
            Some(item) if !self.chance(5) => {
                if fits(&item) {
                    item
                } else {
                    GeneratedItem { tensor: item.tensor.reshape(shape), ..item }
                }
            }
            _ => {
                let leaf_shape: Vec<_> =
                    shape.iter().map(|&size| if broadcasts && self.chance(3) { 1 } else { size }).collect();
                self.leaf(&leaf_shape)
            }
        }
    }

    /// A bounded float. An exact one is a multiple of a quarter, so that its sums are exact too.
    pub fn bounded(&mut self, item: GeneratedItem<'g>) -> Tensor<'g> {
        let x = item.tensor.cast(self.float);
        if item.exact { (x.clamp(-2, 2) * 4).round() / 4 } else { x.tanh() }
    }

    /// Indices within `0..bound`, but for a rare one that fails the launch.
    pub fn indices(&mut self, shape: &[usize], bound: usize) -> Tensor<'g> {
        let source =
            Some(self.compatible_item(shape, false)).filter(|item| item.exact).unwrap_or_else(|| self.leaf(shape));
        let integers = (source.tensor.cast(DType::F32) * 4).cast(DType::I64)
            + self.g.arange(shape.iter().product()).reshape(shape) / 3;
        integers.cast(DType::I64) % (bound as i64 + i64::from(bound == 0 || self.chance(40)))
    }

    fn next(&mut self) -> GeneratedItem<'g> {
        let Some(item) = self.pick(|_| true).filter(|_| !self.chance(12)) else {
            let shape = self.shape();
            return self.leaf(&shape);
        };
        let casts_to_float = item.tensor.dtype() == DType::Bool && self.chance(2);
        let item = if casts_to_float { GeneratedItem { tensor: item.tensor.cast(self.float), ..item } } else { item };
        let kind = self.random.usize(..23);
        if kind < 13
            && self.chance(3)
            && let Some(composed) = self.composed(item)
        {
            return composed;
        }
        match kind {
            22 if self.float == DType::F32 && item.exact && self.chance(2) => self.tensor_core_conv(),
            21 if self.float != DType::F64 && self.chance(2) => self.image_net(),
            20.. if item.tensor.ndim() > 0 && item.tensor.numel() > 0 => self.recurrent_steps(item),
            0..=5 => self.elementwise(item),
            6 | 7 if self.float == DType::F64 => self.smooth(item),
            8 if item.exact => self.update(item),
            _ if item.tensor.ndim() == 0 => GeneratedItem { tensor: item.tensor.broadcast_to(self.shape()), ..item },
            6..=12 => GeneratedItem { tensor: self.view(item.tensor), ..item },
            13..=16 => GeneratedItem { tensor: self.reduction(item), ..item },
            _ => self.combination(item),
        }
    }

    fn elementwise(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        let a = item.tensor;
        let other = self.compatible_item(&item.tensor.shape(), true);
        let b = other.tensor;
        let exact = item.exact && other.exact;
        let x = a.cast(self.float);
        let y = b.cast(self.float);
        let tensor = match self.random.usize(..if exact { 16 } else { 4 }) {
            0 => x - y,
            1 if !exact => self.bounded(item) * self.bounded(other),
            2 if !exact => self.bounded(item) / (self.bounded(other).square() + 1),
            3 if !exact => x * 0.5 + 1,
            1 => a * b,
            2 => x / (y.abs() + 1),
            3 | 4 => a + b,
            5 => a.maximum(b).minimum(3),
            6 => a.lt(b).if_else(b, a),
            7 => a.ge(b) ^ (a.ne(1) & !b.eq(0)),
            8 => x.relu(),
            9 => x.abs().detach().sqrt().floor() - y.sign(),
            10 => (x * 100).cast([DType::I32, DType::I64, DType::U8, DType::Bool][self.random.usize(..4)]),
            11 => a.cast(DType::I32).floor_divide(b.cast(DType::I32) % 3 - 4) + a.cast(DType::U8),
            12 => self.g.with_mode(Mode::Train, || x.dropout(0.25)),
            13 => x.cast(DType::BF16).square().cast(DType::F16).cast(self.float).detach(),
            14 => (0..self.random.usize(..70)).fold(x, |sum, _| (sum * 0.5 - y).abs()),
            _ => -x,
        };
        GeneratedItem { tensor, exact }
    }

    fn smooth(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        let x = self.bounded(item);
        let axis = self.random.usize(..x.ndim().max(1));
        let tensor = match self.random.usize(..8) {
            0 if x.ndim() > 0 => x.softmax(axis),
            1 if x.ndim() > 0 => x.log_softmax(axis),
            2 if x.ndim() > 0 => x.layer_norm(0.1),
            3 => x.gelu() + x.sin(),
            4 => (x.exp() + 1).log().sigmoid(),
            _ => {
                // With the source as a term of the loss, the loss always depends on it.
                let source = if self.grad_sources.is_empty() {
                    x
                } else {
                    self.grad_sources[self.random.usize(..self.grad_sources.len())]
                };
                let loss = x.square().sum_all() + source.square().sum_all();
                return GeneratedItem { tensor: loss.grad(source).tanh(), exact: false };
            }
        };
        self.grad_sources.push(x);
        GeneratedItem { tensor, exact: false }
    }

    /// Sets a variable, often from other variables, and reads it back.
    fn update(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        if self.variables.is_empty() {
            return item;
        }
        let variable = self.variables[self.random.usize(..self.variables.len())];
        let other = self.compatible_item(&variable.shape(), true);
        let current = if self.chance(3) {
            variable.get().flip((0..variable.shape().len()).collect::<Vec<_>>())
        } else {
            variable.get()
        };
        let value = match self.random.usize(..4) {
            _ if !other.exact => current + 1,
            3 if current.ndim() > 0 => {
                self.with_slice_replaced(current, other.tensor.cast(current.dtype()).broadcast_to(variable.shape()))
            }
            0 => other.tensor.broadcast_to(variable.shape()),
            _ => current + other.tensor,
        };
        variable.set(value.cast(variable.dtype()));
        GeneratedItem { tensor: variable.get(), exact: true }
    }

    /// `x` with a slice replaced from `other`, which has its type and shape. The slice's start is computed in the
    /// graph.
    fn with_slice_replaced(&mut self, x: Tensor<'g>, other: Tensor<'g>) -> Tensor<'g> {
        let axis = self.random.usize(..x.ndim());
        let len = self.random.usize(..=x.size(axis));
        let starts = Vec::from_iter((axis > 0 && len % 2 == 1).then(|| x.size(0)));
        x.slice_scatter(other.narrow(axis, 0, len), axis, self.indices(&starts, x.size(axis) - len + 1))
    }

    /// A convolution, a pool, a grouped matmul or attention over the last two axes of `item`, which has elements.
    fn coarse(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        let x = self.bounded(item);
        let height = x.size(-2);
        let width = x.size(-1);
        let [stride, padding, dilation] = [1..4, 0..2, 1..3].map(|range| self.random.usize(range));
        let kernel = [height, width].map(|size| self.random.usize(1..=size.div_ceil(2).min(7)));
        match self.random.usize(..4) {
            0 if item.exact => {
                GeneratedItem { tensor: x.max_pool2d(kernel, stride, kernel.map(|size| size / 2 * padding)), ..item }
            }
            1 if self.float == DType::F64 && height <= 300 => {
                let keys = self.random.usize(1..200);
                let other = self.compatible_item(&[keys, width], false);
                let k = self.bounded(other);
                let attention = Attention::new().dropout(0.25 * padding as f64);
                let attention = if self.chance(2) { attention.causal() } else { attention };
                self.grad_sources.extend([x, k]);
                GeneratedItem {
                    tensor: self.g.with_mode(Mode::Train, || attention.apply(x, k, k.flip(0))),
                    exact: false,
                }
            }
            2 if stride == 1 => {
                let rows = x.reshape((-1, width));
                let other = self.compatible_item(&[dilation + padding, width, kernel[0]], false);
                let ends = self.indices(&[dilation + padding], rows.size(0) + 1).sort(0).0;
                let tensor = rows.grouped_matmul(self.bounded(other), ends);
                GeneratedItem { tensor, exact: item.exact && other.exact }
            }
            kind => {
                let channels = if x.ndim() > 2 && x.size(-3) <= 12 { x.size(-3) } else { 1 };
                let other = self.compatible_item(&[channels, channels, kernel[0], kernel[1]], false);
                let x = x.reshape((-1, channels, height, width));
                let w = self.bounded(other);
                let tensor = match kind {
                    3 if x.numel() <= 4096 => x.conv_transpose2d(w, stride, 0, stride - 1, 1, dilation),
                    _ => x.conv2d(w, stride, padding, dilation, 1),
                };
                GeneratedItem { tensor, exact: item.exact && other.exact }
            }
        }
    }

    /// A few steps of a recurrent cell on the rows of `item`, which has elements, with the sums that its gradient takes.
    fn recurrent_steps(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        let mut state = self.bounded(item).reshape((-1, item.tensor.size(-1)));
        if state.size(1) > 128 || state.size(0) > 512 {
            state =
                state.narrow(0, 0, state.size(0).min(100)).narrow(1, 0, state.size(1).min(self.random.usize(1..128)));
        }
        let width = state.size(1);
        let gates = self.random.usize(1..4);
        let weight = self.compatible_item(&[gates * width, width], false);
        let exact = item.exact && weight.exact;
        let weight = self.bounded(weight);
        let weight = if self.chance(2) { weight.t() } else { weight.reshape((width, -1)) };
        let form = self.random.usize(..4);
        let mut terms = Vec::new();
        for _ in 0..self.random.usize(1..7) {
            let left = if self.chance(3) { (-state.t()).t() } else { state };
            let mut gate_values =
                self.bounded(GeneratedItem { tensor: left.matmul(weight) / 4 + weight.select(0, 0), exact });
            if form > 0 {
                gate_values =
                    self.bounded(GeneratedItem { tensor: gate_values - gate_values.sum_keepdim(1) / 4, exact });
            }
            // In 16 bits, each term would be rounded, and their sum only once.
            let wide = |x: Tensor<'g>| x.cast(self.float.wide());
            terms.push(if form == 1 { wide(gate_values).sum(0) } else { wide(gate_values).t().matmul(wide(state)) });
            let parts = gate_values.chunk(gates, 1);
            state = self.bounded(GeneratedItem { tensor: parts[0].flip(form % 2) - parts[gates - 1] * state, exact });
        }
        let total = terms.into_iter().reduce(|a, b| a + b).filter(|_| self.chance(2));
        GeneratedItem { tensor: total.unwrap_or(state), exact }
    }

    /// A convolution of enough channels for tensor cores, or one of its gradients.
    fn tensor_core_conv(&mut self) -> GeneratedItem<'g> {
        let [batch, channels, filters, height, width] =
            [1..4, 6..12, 33..38, 10..15, 10..15].map(|range| self.random.usize(range));
        let [x, w] = [[batch, channels, height, width], [filters, channels, 3, 2]].map(|shape| {
            let leaf = self.leaf(&shape);
            self.bounded(leaf)
        });
        let y = x.conv2d(w, 1, (1, self.random.usize(1..3)), 1, 1);
        let upstream_grad = self.leaf(&y.shape());
        let loss = (y * self.bounded(upstream_grad)).sum_all();
        let part = self.random.usize(..3);
        GeneratedItem { tensor: if part == 0 { y } else { loss.grad([x, w][part - 1]) }, exact: true }
    }

    fn view(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let mut shape = x.shape();
        let axis = self.random.usize(..x.ndim());
        match self.random.usize(..8) {
            0 | 1 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                self.random.shuffle(&mut order);
                x.permute(order)
            }
            2 => {
                self.random.shuffle(&mut shape);
                x.reshape(shape)
            }
            3 => match (2..=8)
                .rev()
                .find(|&factor| x.numel() > 0 && x.numel().is_multiple_of(factor) && self.random.bool())
            {
                Some(factor) => x.reshape((-1, factor)),
                None => x.flatten(axis),
            },
            4 => {
                let start = self.random.usize(..=shape[axis] / 2);
                x.slice_step(
                    axis,
                    start..self.random.usize(shape[axis].div_ceil(2).max(start)..=shape[axis]),
                    self.random.usize(1..4),
                )
            }
            5 => x.flip(axis),
            6 => x.pad(axis, self.random.usize(..3), self.random.usize(..3), 1),
            _ => {
                shape.insert(axis, self.random.usize(1..5));
                x.unsqueeze(axis).broadcast_to(shape)
            }
        }
    }

    fn reduction(&mut self, item: GeneratedItem<'g>) -> Tensor<'g> {
        let x = item.tensor;
        let axis = self.random.usize(..item.tensor.ndim());
        let axes: Vec<_> = (0..x.ndim()).filter(|&candidate| candidate == axis || self.chance(4)).collect();
        let term = if x.dtype().is_float() { self.bounded(item) } else { x };
        let ordered = item.exact && x.numel() > 0;
        match self.random.usize(..11) {
            9 if ordered => x.argsort(axis),
            10 if ordered => x.topk(self.random.usize(..=x.size(axis)), axis).0,
            0 if ordered => x.amax_keepdim(axes),
            1 if ordered => x.amin(axes),
            2 if ordered => x.argmax(axis),
            3 => term.cumsum(axis),
            4 => term.sum(axes),
            5 => term.sum_all(),
            6 | 7 => term.cast(self.float) - term.sum_keepdim(axes),
            _ => term.sum_keepdim(axes),
        }
    }

    fn combination(&mut self, item: GeneratedItem<'g>) -> GeneratedItem<'g> {
        let x = item.tensor;
        let axis = self.random.usize(..item.tensor.ndim());
        let shape = x.shape();
        let mut other_shape = x.shape();
        let widest = shape.iter().map(|&size| size.max(1)).product::<usize>();
        let small = self.size().min(MAX_ELEMENTS / widest.max(1));
        other_shape[axis] = small;
        match self.random.usize(..9) {
            7 => {
                let other = self.compatible_item(&shape, false);
                let [x, y] = to_common_dtype(x, other);
                GeneratedItem { tensor: self.with_slice_replaced(x, y), exact: item.exact && other.exact }
            }
            8 if x.ndim() > 1 && x.numel() > 0 => self.coarse(item),
            0 => {
                let other = self.compatible_item(&other_shape, false);
                let [x, y] = to_common_dtype(x, other);
                let parts = [x, y, x];
                GeneratedItem {
                    tensor: self.g.concat(&parts[..self.random.usize(2..4)], axis),
                    exact: item.exact && other.exact,
                }
            }
            1 => GeneratedItem { tensor: x.index_select(axis, self.indices(&[small], shape[axis])), ..item },
            2 => GeneratedItem { tensor: x.gather(axis, self.indices(&other_shape, shape[axis])), ..item },
            kind @ (3 | 4) => {
                let other = self.compatible_item(&other_shape, false);
                let base = self.bounded(item);
                let values = self.bounded(other);
                let tensor = match kind {
                    3 => base.index_add(axis, self.indices(&[small], shape[axis]), values),
                    _ => base.scatter_add(axis, self.indices(&other_shape, shape[axis]), values),
                };
                GeneratedItem { tensor, exact: item.exact && other.exact }
            }
            _ => {
                let batch = if self.chance(2) { &shape[..shape.len().saturating_sub(2)] } else { &[] };
                let other = self.compatible_item(&[batch, &[small, shape[shape.len() - 1]]].concat(), false);
                let mut left = self.bounded(item);
                let right = self.bounded(other).t();
                if self.chance(3) {
                    left = left.pad(-1, 1, 2, 0).slice(-1, (1, -2));
                }
                GeneratedItem { tensor: left.matmul(right), exact: item.exact && other.exact }
            }
        }
    }
}
