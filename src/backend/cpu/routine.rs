//! Translates a kernel into instructions that each work on a whole tile.
//!
//! A tile is some points with all of their steps, so a reduction is one instruction, and the cost of
//! interpreting is spread over about a thousand elements.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Atom, Effect, Expr, Index, Kernel, POINT, Param, Reach, STEP, ValueId, gcd};

/// The elements of a tile, unless one lane is longer. A few registers of them fit the first cache.
const TILE: usize = 1024;
/// The fewest points in the tile of a column kernel, whose rows should fill several cache lines.
const COLUMNS: usize = 64;

pub(super) struct Routine {
    pub lanes: Lanes,
    pub guard: Vec<usize>,
    pub tile_points: usize,
    /// The type and length of each register.
    pub registers: Vec<(DType, usize)>,
    /// Run once by each thread: what is the same in every tile.
    pub prologue: Vec<Instruction>,
    pub body: Vec<Instruction>,
}

pub(super) struct Instruction {
    pub action: Action,
    /// That of the result, and of all operands but those of a spread or a reduction.
    pub reach: Reach,
    pub result: Option<usize>,
    pub operands: SmallVec<[usize; 3]>,
}

pub(super) enum Action {
    /// Anything that does not involve an index. The values that it names are `operands`, in order.
    Compute(Expr),
    /// Repeats a value of this smaller reach.
    Spread(Reach),
    Position(Walk),
    Load {
        param: usize,
        dtype: DType,
        walk: Walk,
    },
    Store {
        param: usize,
        dtype: DType,
        walk: Walk,
    },
    Check,
}

/// How an index moves along the counter that is innermost in a tile: by `stride` at each element,
/// except that it may jump at multiples of `period`. A period of 0 means never.
pub(super) struct Walk {
    pub index: Index,
    pub stride: i64,
    pub period: usize,
    /// The values that are the instruction's operands, among which are those that the index reads.
    pub values: SmallVec<[ValueId; 3]>,
}

/// The counter that is innermost among the elements of `reach`.
pub(super) fn innermost(lanes: Lanes, reach: Reach) -> usize {
    if reach == Reach::Element && lanes.inner == 1 { STEP } else { POINT }
}

impl Routine {
    pub fn new(kernel: &Kernel) -> Self {
        let lanes = kernel.lanes;
        let fewest = if lanes.inner == 1 { 1 } else { COLUMNS };
        let tile_points = (TILE / lanes.len).max(fewest).min(lanes.points());
        let mut translator =
            Translator { kernel, results: Vec::new(), forms: HashMap::new(), prologue: Vec::new(), body: Vec::new() };
        (0..kernel.values.len()).for_each(|id| translator.value(id));
        kernel.effects.iter().for_each(|effect| translator.effect(effect));

        let Translator { results, prologue, body, .. } = translator;
        let mut routine =
            Self { lanes, guard: kernel.guard.clone(), tile_points, registers: Vec::new(), prologue, body };
        routine.assign_registers(&results);
        routine
    }

    pub fn len_of(&self, reach: Reach, points: usize) -> usize {
        match reach {
            Reach::Uniform => 1,
            Reach::Point => points,
            Reach::Element => points * self.lanes.len,
        }
    }

    /// Maps results to registers, each of which is reused after its last reader in the body.
    fn assign_registers(&mut self, results: &[(DType, Reach)]) {
        let (mut prologue, mut body) = (std::mem::take(&mut self.prologue), std::mem::take(&mut self.body));
        let mut last_reader = vec![0; results.len()];
        for (place, instruction) in prologue.iter().chain(&body).enumerate() {
            instruction.operands.iter().for_each(|&result| last_reader[result] = place);
        }
        prologue
            .iter()
            .filter_map(|instruction| instruction.result)
            .for_each(|result| last_reader[result] = usize::MAX);

        let (mut assigned, mut free) = (vec![0; results.len()], HashMap::<_, Vec<usize>>::new());
        for (place, instruction) in prologue.iter_mut().chain(&mut body).enumerate() {
            if let Some(result) = &mut instruction.result {
                let (dtype, reach) = results[*result];
                assigned[*result] = free.get_mut(&(dtype, reach)).and_then(Vec::pop).unwrap_or_else(|| {
                    self.registers.push((dtype, self.len_of(reach, self.tile_points)));
                    self.registers.len() - 1
                });
                *result = assigned[*result];
            }
            for operand in &mut instruction.operands {
                if last_reader[*operand] == place {
                    last_reader[*operand] = usize::MAX;
                    free.entry(results[*operand]).or_default().push(assigned[*operand]);
                }
                *operand = assigned[*operand];
            }
        }
        (self.prologue, self.body) = (prologue, body);
    }
}

struct Translator<'a> {
    kernel: &'a Kernel,
    /// The type and reach of each instruction's result.
    results: Vec<(DType, Reach)>,
    /// The result that holds a value, spread to some reach.
    forms: HashMap<(ValueId, Reach), usize>,
    prologue: Vec<Instruction>,
    body: Vec<Instruction>,
}

impl Translator<'_> {
    fn value(&mut self, id: ValueId) {
        let value = &self.kernel.values[id];
        let action = match &value.expr {
            Expr::Position(index) => Action::Position(self.walk(index, value.reach, value.expr.operands())),
            Expr::Load { param, index } => Action::Load {
                param: *param,
                dtype: self.stored_type(*param),
                walk: self.walk(index, value.reach, value.expr.operands()),
            },
            other => Action::Compute(other.clone()),
        };
        let wanted = if matches!(value.expr, Expr::Reduce(..)) { Reach::Element } else { value.reach };
        let operands = value.expr.operands().into_iter().map(|operand| self.form(operand, wanted)).collect();
        self.define(id, value.reach, action, operands);
    }

    fn effect(&mut self, effect: &Effect) {
        let reach = effect.reach();
        let action = match effect {
            Effect::Check { .. } => Action::Check,
            Effect::Store { param, index, .. } => Action::Store {
                param: *param,
                dtype: self.stored_type(*param),
                walk: self.walk(index, reach, effect.operands()),
            },
        };
        let operands = effect.operands().into_iter().map(|operand| self.form(operand, reach)).collect();
        self.body.push(Instruction { action, reach, result: None, operands });
    }

    fn form(&mut self, id: ValueId, reach: Reach) -> usize {
        let own = self.kernel.values[id].reach;
        match self.forms.get(&(id, reach)) {
            Some(&result) => result,
            None => self.define(id, reach, Action::Spread(own), [self.forms[&(id, own)]][..].into()),
        }
    }

    fn define(&mut self, id: ValueId, reach: Reach, action: Action, operands: SmallVec<[usize; 3]>) -> usize {
        let (value, result) = (&self.kernel.values[id], self.results.len());
        self.results.push((value.dtype, reach));
        self.forms.insert((id, reach), result);
        let list = if value.reach == Reach::Uniform { &mut self.prologue } else { &mut self.body };
        list.push(Instruction { action, reach, result: Some(result), operands });
        result
    }

    fn stored_type(&self, param: usize) -> DType {
        let Param::Buffer { dtype, .. } = self.kernel.params[param] else { unreachable!("only buffers are indexed") };
        dtype
    }

    fn walk(&self, index: &Index, reach: Reach, values: SmallVec<[ValueId; 3]>) -> Walk {
        let (stride, period) = self.pace(index, innermost(self.kernel.lanes, reach), &mut HashMap::new());
        Walk { index: index.clone(), stride, period: period as usize, values }
    }

    /// The stride and period of `index` along the counter `fast`.
    fn pace(&self, index: &Index, fast: usize, steady: &mut HashMap<ValueId, i64>) -> (i64, i64) {
        let is_fast = |atom: &Atom| matches!(atom, Atom::Axis { axis, .. } if *axis == fast);
        index.terms().iter().fold((0, 0), |(stride, period), (atom, factor)| {
            let (moves, jumps) = match atom {
                Atom::Axis { .. } => (is_fast(atom).into(), 0),
                Atom::Digit { of, divisor, size } => match (of.terms(), of.offset()) {
                    ([(counter, 1)], 0) if is_fast(counter) => {
                        if *divisor == 1 {
                            (1, *size)
                        } else {
                            (0, *divisor)
                        }
                    }
                    _ => (0, self.constant_for(of, fast, steady)),
                },
                Atom::Value { value, .. } => (0, self.steady_for(*value, fast, steady)),
            };
            (stride + moves * factor, gcd(period, jumps))
        })
    }

    /// The period for which `index` stays the same.
    fn constant_for(&self, index: &Index, fast: usize, steady: &mut HashMap<ValueId, i64>) -> i64 {
        let (stride, period) = self.pace(index, fast, steady);
        if stride == 0 { period } else { 1 }
    }

    /// The period for which a value stays the same.
    fn steady_for(&self, id: ValueId, fast: usize, steady: &mut HashMap<ValueId, i64>) -> i64 {
        if let Some(&period) = steady.get(&id) {
            return period;
        }
        let expr = &self.kernel.values[id].expr;
        let period = match expr.index() {
            Some(index) => self.constant_for(index, fast, steady),
            None if matches!(expr, Expr::Reduce(..)) => (fast == POINT).into(),
            None => expr
                .operands()
                .into_iter()
                .fold(0, |period, operand| gcd(period, self.steady_for(operand, fast, steady))),
        };
        steady.insert(id, period);
        period
    }
}
