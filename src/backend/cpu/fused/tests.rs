//! Random kernels give the same bits with compiled loops and windows as in the interpreter alone.

use fastrand::Rng;
use parking_lot::Mutex;

use super::bytecode::{Action, Bytecode};
use super::jit::CodeCache;
use super::windows::TableShape;
use super::{CpuArg, interpreter};
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::simd::InstructionSet;
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::compile::{Effect, Expr, FusedKernel, Index, LoopLevel, POINT, Param, STEP, ValueId};
use crate::graph::{Binary, Compare, Reduce, Unary};

/// Stores leave this many elements free between rows, so a wrong one shows.
const GAP: usize = 3;

struct RandomKernel {
    random: Rng,
    kernel: FusedKernel,
    /// The elements of each parameter.
    lens: Vec<usize>,
    loads: Vec<ValueId>,
}

impl RandomKernel {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut size = |most: f64| most.powf(1.1 * random.f64() - 0.1).ceil() as usize;
        let lanes = match seed % 3 {
            0 => Lanes { outer: size(40.0) * size(150.0), len: 1, inner: 1 },
            1 => Lanes { outer: size(60.0), len: size(if seed % 10 == 1 { 3000.0 } else { 200.0 }), inner: 1 },
            _ => Lanes { outer: size(4.0), len: size(50.0), inner: size(400.0) },
        };
        let mut this = Self { random, kernel: FusedKernel::empty(lanes), lens: Vec::new(), loads: Vec::new() };
        let updated = this.layout(0);
        let param = this.param(&updated, DType::F32, true);
        let loaded = if this.random.bool() { param } else { this.param(&updated, DType::F32, false) };
        this.kernel.in_place.extend((loaded != param).then_some([loaded, param]));
        this.load(loaded, updated.clone());
        if this.random.usize(..4) == 0 {
            let lane_start = [Index::axis(POINT, lanes.points()), Index::default()];
            // A column kernel may stream, and then stores the start of a lane before it has read the rest.
            (lanes.inner == 1).then(|| this.load(loaded, updated.rewritten(&lane_start, &|id| id)));
        }
        this.push(Expr::Compare(Compare::Lt, 0, 0), DType::Bool);
        for _ in 0..this.random.usize(1..120) {
            this.add_value();
        }
        // Values that nothing has used live until here, and are more than the machine has registers.
        let unused = |id: &usize| this.kernel.values.iter().all(|value| !value.expr.operands().contains(id));
        let unused = Vec::from_iter((0..this.kernel.values.len()).filter(unused).rev());
        let total = unused.into_iter().fold(0, |total, id| this.fold(total, id));
        let mut stores = vec![(param, updated, total)];
        for _ in 0..this.random.usize(..4) {
            let gap = GAP * this.random.usize(..2);
            let index = this.layout(gap);
            let value = this.random.usize(..this.kernel.values.len());
            stores.push((this.param(&index, this.kernel.values[value].dtype, true), index, value));
        }
        this.random.shuffle(&mut stores);
        let level = if lanes.len == 1 { LoopLevel::Point } else { LoopLevel::Element };
        let effects = stores.into_iter().map(|(param, index, value)| Effect::Store { param, index, value, level });
        this.kernel.effects = effects.collect();
        let for_points = (0..this.kernel.values.len()).filter(|&id| this.kernel.values[id].level <= LoopLevel::Point);
        if let Some(value) = this.random.choice(Vec::from_iter(for_points)) {
            let index = Index::axis(POINT, lanes.points());
            let param = this.param(&index, this.kernel.values[value].dtype, true);
            this.kernel.effects.push(Effect::Store { param, index, value, level: LoopLevel::Point });
        }
        this
    }

    /// The three axes of the elements, with their sizes. A map gets two from its points.
    fn axes(&self) -> [(Index, usize); 3] {
        let Lanes { outer, len, inner } = self.kernel.lanes;
        let step = (if len == 1 { Index::default() } else { Index::axis(STEP, len) }, len);
        let inner = if len == 1 { (1..=150).rfind(|&size| outer.is_multiple_of(size)).unwrap() } else { inner };
        let points = self.kernel.lanes.points();
        let (high, low) = Index::axis(POINT, points).div_rem(inner);
        [(high, points / inner), step, (low, inner)]
    }

    /// Row-major, with a gap after each row.
    fn layout(&self, mut gap: usize) -> Index {
        let mut index = Index::default();
        let mut stride = 1;
        for (axis, size) in self.axes().into_iter().rev().filter(|&(_, size)| size > 1) {
            index = index.plus(&axis, stride as i64);
            stride = stride * size + std::mem::take(&mut gap);
        }
        index
    }

    /// Each axis is read in order, backwards, as a broadcast, in blocks, or with repeats or gaps as in a resize.
    fn random_index(&mut self) -> Index {
        let mut index = Index::default().shifted(self.random.i64(0..3));
        let mut stride = 1;
        for (axis, size) in self.axes().into_iter().rev() {
            let (position, extent) = match self.random.usize(..10) {
                0 | 1 => continue,
                2 => (Index::default().plus(&axis, -1).shifted(size as i64 - 1), size),
                3 => (Index::default().plus(&axis, self.random.i64(1..20)).div_rem(3).0, 7 * size),
                4 => {
                    // A block of this axis lies beyond all the rest, as after a transpose.
                    let block = self.random.choice([8, 32, 96, 128]).unwrap();
                    let (high, low) = axis.div_rem(block);
                    index = index.plus(&high, 1 << 12);
                    (low, block)
                }
                _ => (axis, size),
            };
            index = index.plus(&position, stride as i64);
            stride *= extent + usize::from(self.random.usize(..5) == 0);
        }
        index
    }

    fn param(&mut self, index: &Index, dtype: DType, written: bool) -> usize {
        let lanes = self.kernel.lanes;
        let positions = (0..lanes.elements()).map(|i| index.evaluate(&[i / lanes.len, i % lanes.len], &|_| 0));
        self.lens.push(positions.max().unwrap() as usize + 1);
        self.kernel.params.push(Param::Buffer { dtype, written, aligned: false });
        self.lens.len() - 1
    }

    fn push(&mut self, expr: Expr, dtype: DType) -> ValueId {
        self.kernel.push(expr, dtype)
    }

    fn load(&mut self, param: usize, index: Index) {
        let dtype = self.kernel.params[param].dtype();
        let loaded = self.push(Expr::Load { param, index }, dtype);
        let loaded = if dtype == DType::F64 { self.push(Expr::Convert(loaded), DType::F32) } else { loaded };
        self.loads.extend((dtype != DType::Bool).then_some(loaded));
    }

    fn any(&mut self, dtype: DType) -> ValueId {
        let values = &self.kernel.values;
        self.random.choice(Vec::from_iter((0..values.len()).filter(|&id| values[id].dtype == dtype))).unwrap()
    }

    /// Lets `total` depend on the value `id`, without making it a NaN.
    fn fold(&mut self, total: ValueId, id: ValueId) -> ValueId {
        let is_bool = self.kernel.values[id].dtype == DType::Bool;
        let term = if is_bool { self.push(Expr::Convert(id), DType::F32) } else { id };
        let sum = self.push(Expr::Binary(Binary::Add, total, term), DType::F32);
        let is_number = self.push(Expr::Compare(Compare::Eq, sum, sum), DType::Bool);
        self.push(Expr::Select(is_number, sum, total), DType::F32)
    }

    fn add_value(&mut self) {
        use Binary::*;
        let [a, b] = [(); 2].map(|()| self.any(DType::F32));
        let [p, q, r] = [(); 3].map(|()| self.any(DType::Bool));
        let random = &mut self.random;
        let unary = random.choice([Unary::Neg, Unary::Abs, Unary::Sqrt, Unary::Rsqrt, Unary::Tanh]).unwrap();
        let compare = random.choice([Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le]).unwrap();
        let (expr, dtype) = match random.usize(..20) {
            0..4 => {
                let dtype = [DType::F64, DType::Bool].get(random.usize(..8)).copied().unwrap_or(DType::F32);
                let index = self.random_index();
                let param = self.param(&index, dtype, false);
                return self.load(param, index);
            }
            // If the loaded numbers are halves, the order of a sum does not show.
            4 | 5 if self.kernel.lanes.len > 1 => {
                let kind = random.choice([Reduce::Sum, Reduce::Max, Reduce::Min]).unwrap();
                (Expr::Reduce(kind, *random.choice(&self.loads).unwrap()), DType::F32)
            }
            6 => (Expr::Literal(Value::Float(random.f64())), DType::F32),
            7 | 8 => (Expr::Unary(unary, a), DType::F32),
            9 | 10 => (Expr::Compare(compare, a, b), DType::Bool),
            11 => (Expr::Select(p, a, b), DType::F32),
            12 => {
                let logic = [
                    Expr::Binary(And, p, q),
                    Expr::Binary(Or, p, q),
                    Expr::Unary(Unary::Not, p),
                    Expr::Convert(a),
                    Expr::Select(q, p, r),
                ];
                (random.choice(logic).unwrap(), DType::Bool)
            }
            _ => (Expr::Binary(random.choice([Add, Sub, Mul, Div, Max, Min]).unwrap(), a, b), DType::F32),
        };
        self.push(expr, dtype);
    }

    /// The bits of each buffer after a run on multiples of `unit`. All NaNs count as one.
    fn run(&self, bytecode: &Bytecode, unit: f64) -> Vec<Vec<u64>> {
        let mut random = Rng::with_seed(0);
        let mut number = || match random.usize(..2000) {
            0 => random.choice([f64::NAN, f64::INFINITY, f64::NEG_INFINITY]).unwrap(),
            _ => f64::from(random.i8(-20..=20)) * unit,
        };
        let buffers = self.kernel.params.iter().zip(&self.lens).map(|(param, &len)| match param.dtype() {
            DType::F32 => Vec::from_iter((0..len + GAP).flat_map(|_| (number() as f32).to_le_bytes())),
            DType::F64 => Vec::from_iter((0..len + GAP).flat_map(|_| number().to_le_bytes())),
            DType::Bool => Vec::from_iter((0..len + GAP).map(|_| 7 * u8::from(number() > 0.0))),
            DType::BF16 | DType::F16 | DType::I32 | DType::I64 | DType::U8 => unreachable!("no kernel here has one"),
        });
        let mut buffers = Vec::from_iter(buffers);
        let args = buffers.iter_mut().zip(&self.kernel.params).zip(&self.lens);
        let args = args.map(|((bytes, param), len)| CpuArg {
            value: bytes.as_mut_ptr() as u64,
            bytes: len * param.dtype().size(),
        });
        let mut args = Vec::from_iter(args);
        self.kernel.in_place.iter().for_each(|&[loaded, stored]| args[loaded] = args[stored]);
        let mut latch = [0; 2];
        let mut scratch = Scratch::new(bytecode.layout.bytes);
        for tile in (0..bytecode.tiling.count()).rev() {
            // SAFETY: each argument has a buffer, which only a pair that is in place shares.
            unsafe { interpreter::run(bytecode, tile..tile + 1, &args, &Mutex::new(&mut latch), &mut scratch) };
        }
        let bits = |(bytes, param): (&Vec<u8>, &Param)| {
            let elements =
                bytes.chunks(param.dtype().size()).map(|element| match Value::read(param.dtype(), element) {
                    Value::Float(x) => {
                        if x.is_nan() {
                            u64::MAX
                        } else {
                            x.to_bits()
                        }
                    }
                    Value::Int(_) => element[0].into(),
                });
            Vec::from_iter(elements)
        };
        buffers.iter().zip(&self.kernel.params).map(bits).collect()
    }
}

/// Those that this machine has.
fn instruction_sets() -> &'static [InstructionSet] {
    match InstructionSet::current() {
        Some(InstructionSet::Avx512) => &[InstructionSet::Avx2, InstructionSet::Avx512],
        Some(InstructionSet::Avx2) => {
            println!("skipped: AVX-512, which this machine lacks");
            &[InstructionSet::Avx2]
        }
        None => {
            println!("skipped: the JIT, which needs AVX2");
            &[]
        }
    }
}

#[test]
fn compiled_loops_and_windows_change_no_bit() {
    let sets = instruction_sets();
    let mut caches = [CodeCache::default(), CodeCache::default()];
    let mut loops = 0;
    let mut with_windows = 0;
    for seed in 0..300 {
        let case = RandomKernel::new(seed);
        let expected = case.run(&Bytecode::new(&case.kernel, None, &mut CodeCache::default()), 0.5);
        let mut rounded = Vec::new();
        for (&set, cache) in sets.iter().zip(&mut caches) {
            let compiled = Bytecode::new(&case.kernel, Some(set), cache);
            loops += compiled.code.len();
            assert!(case.run(&compiled, 0.5) == expected, "seed {seed}, vectors of {}", set.vector_len());
            rounded.push(case.run(&compiled, 0.1));
            with_windows +=
                compiled.phases[0].iter().filter(|first| matches!(first.action, Action::FindWindows(_))).count();
        }
        assert!(rounded.first() == rounded.last(), "seed {seed}: the width of a vector changes a sum");
    }
    assert!(loops >= 300 * sets.len() && with_windows >= 20 * sets.len(), "{loops} loops, {with_windows} windows");
}

#[test]
fn a_table_has_windows_if_its_neighbours_are_near() {
    for &set in instruction_sets() {
        for (stride, element_size, expected) in
            [(1, 4, true), (3, 4, true), (2, 8, true), (20, 4, false), (1 << 40, 8, false)]
        {
            let table = Vec::from_iter((0..50).map(|entry| entry * stride));
            let shape = TableShape::new(set, table.len(), element_size).unwrap();
            let mut description = vec![0; shape.description_len()];
            shape.find_windows(&table, &mut description);
            assert_eq!(shape.windows(&description).is_some(), expected, "a stride of {stride}");
        }
    }
}
