//! `when` blocks. Their ops are pure like any others; only their effects are conditional, through [`Op::Gate`].

use super::{Graph, Mistake, NodeId, Op, Operand, Recorded, Tensor, Term};
use crate::base::{SharedSort, Value};

/// How deep `when` blocks may nest.
const MAX_DEPTH: usize = 32;

/// A `when` block that is being recorded.
#[derive(Clone, Copy)]
pub(super) struct OpenWhen {
    /// Blocks count from 1. Nodes outside all blocks have 0.
    pub number: u32,
    condition: NodeId,
}

impl Graph {
    /// Records `body` so that its `set`s, checks and outputs take effect only in launches where
    /// `condition`, a single boolean, holds. The device decides, and skips the work of an untaken block.
    ///
    /// An output of an untaken block gives [`Error::DeadOutput`](crate::Error::DeadOutput). Any use of the
    /// block's tensors after it is [`Error::EscapedTensor`](crate::Error::EscapedTensor): pass values out
    /// through a variable. Blocks nest, up to 32 deep.
    ///
    /// ```
    /// # use refrain::{DType, Graph, Init};
    /// let g = Graph::new();
    /// let best = g.state("best", DType::F32, [], Init::Constant(f64::INFINITY));
    /// let loss = g.input("loss", DType::F32, []);
    /// g.when(loss.lt(best), || best.set(loss));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn when<'g, R>(&'g self, condition: impl Operand<'g>, body: impl FnOnce() -> R) -> R {
        let condition = Term::of(condition);
        let condition = self.attempt("when", || {
            let condition = self.single_mask(condition)?;
            if self.state.borrow().context.blocks.len() == MAX_DEPTH {
                return Err(Mistake::argument(format!("blocks nest at most {MAX_DEPTH} deep")));
            }
            condition.id()
        });
        let Some(condition) = condition else { return body() };
        self.state.borrow_mut().block_count += 1;
        let number = self.state.borrow().block_count;
        let earlier_sets = self.state.borrow().overwritten.len();
        let result = self.block(|context, _| context.blocks.push(OpenWhen { number, condition }), body);

        // Each variable that the block set keeps its earlier value if the block is not taken.
        let mut overwritten = self.state.borrow_mut().overwritten.split_off(earlier_sets);
        overwritten.order_by(Ord::cmp);
        overwritten.dedup_by_key(|&mut (variable, _)| variable);
        self.attempt("when", || {
            overwritten.into_iter().try_for_each(|(variable, before)| {
                let inside = self.state.borrow().bindings[variable].current();
                let merged = self.gate(condition, inside, before)?;
                self.bind(variable, before, merged)
            })
        });
        result
    }

    /// Checks that `term` is a boolean with one element, and reshapes it to `[]`.
    pub(super) fn single_mask<'g>(&'g self, term: Term<'g>) -> Recorded<Tensor<'g>> {
        let mask = term.to_tensor(self)?.expect_mask()?;
        if mask.numel() != 1 {
            return Err(Mistake::shape("a single boolean, such as an `any_all` or `all_all`", &mask.dims()?));
        }
        mask.reshape_to(&[])
    }

    /// Records an [`Op::Gate`]. It is the only way for a value to leave a block, so it skips the check for escaped
    /// tensors.
    fn gate(&self, condition: NodeId, taken: NodeId, otherwise: NodeId) -> Recorded<Tensor<'_>> {
        self.add_node(Op::Gate, None, &[condition, taken, otherwise])
    }

    /// `value` if all open blocks are taken, and zeros otherwise.
    pub(super) fn if_taken(&self, value: Tensor<'_>) -> Recorded<NodeId> {
        self.if_taken_else(value, 0)
    }

    pub(super) fn if_taken_else(&self, value: Tensor<'_>, otherwise: i64) -> Recorded<NodeId> {
        let blocks = self.state.borrow().context.blocks.clone();
        blocks.iter().rev().try_fold(self.own(value)?.id()?, |inside, block| {
            let filled = self.literal(Value::Int(otherwise), value.dtype(), &value.dims()?)?;
            self.gate(block.condition, inside, filled.id()?)?.id()
        })
    }

    /// Records `body` as if no block and no loop were open, for what belongs to the whole graph.
    pub(crate) fn unconditionally<R>(&self, body: impl FnOnce() -> R) -> R {
        self.block(|context, _| (context.blocks, context.loops) = Default::default(), body)
    }
}
