//! Custom backward rules (VJPs).

use std::sync::Arc;

use crate::graph::blocks::BlockContext;
use crate::graph::{Graph, Mistake, NodeId, Op, Recorded, Tensor};

type BackwardFn = dyn for<'g> Fn(Tensor<'g>, &[Tensor<'g>], Tensor<'g>) -> Vec<Tensor<'g>> + Send + Sync;

#[derive(Clone)]
pub(in crate::graph) struct CustomRule {
    function: Arc<BackwardFn>,
    /// How many of the tensors passed to `function` get a gradient. They come first.
    inputs: usize,
    /// The scope, mode and precision in effect when the rule was attached.
    context: BlockContext,
    /// Whether a built-in call attached the rule. Its ops are then attributed to that call, like those of any gradient.
    is_built_in: bool,
}

impl<'g> Tensor<'g> {
    /// The same value, whose gradient flows to `inputs` by `rule`, and not back through the ops that made it.
    ///
    /// `rule` is given the gradient of this value, the inputs, and the value itself. It returns each
    /// input's gradient, in that input's shape. It records ordinary ops, which fuse like any others and
    /// can be differentiated again. It cannot borrow tensors: list those that it needs among the inputs,
    /// and `detach` them if they are to get no gradient. What it returns for those, and for integers, is ignored.
    ///
    /// ```
    /// # use refrain::{DType, Graph};
    /// # let g = Graph::new();
    /// let x = g.input("x", DType::F32, [8]);
    /// // A straight-through estimator: the gradient passes wherever `x` is within [-1, 1].
    /// let binary = x.sign().with_grad([x], |grad, [x], _| [x.abs().le(1).if_else(grad, 0)]);
    /// g.output("gradient", binary.sum_all().grad(x));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn with_grad<const N: usize>(
        self,
        inputs: [Self; N],
        rule: impl for<'r> Fn(Tensor<'r>, [Tensor<'r>; N], Tensor<'r>) -> [Tensor<'r>; N] + Send + Sync + 'static,
    ) -> Self {
        let is_built_in = self.graph().state.borrow().origin.is_some();
        self.graph().call("with_grad", || {
            self.with_rule(&inputs, &[], is_built_in, move |gradient, inputs, value| {
                rule(gradient, std::array::from_fn(|i| inputs[i]), value).to_vec()
            })
        })
    }

    /// [`with_grad`](Self::with_grad) for any number of inputs. `rule` is also given `others`, after the inputs, and
    /// returns no gradient for them.
    pub(in crate::graph) fn with_rule(
        self,
        inputs: &[Self],
        others: &[Self],
        is_built_in: bool,
        rule: impl for<'r> Fn(Tensor<'r>, &[Tensor<'r>], Tensor<'r>) -> Vec<Tensor<'r>> + Send + Sync + 'static,
    ) -> Recorded<Self> {
        let result = self.graph().apply(Op::WithGrad, &[&[self.expect_float()?.detach()], inputs, others].concat())?;
        let state = &mut *self.graph().state.borrow_mut();
        let rule =
            CustomRule { function: Arc::new(rule), inputs: inputs.len(), context: state.context.clone(), is_built_in };
        state.custom_rules.insert(result.id()?, rule);
        Ok(result)
    }
}

impl Graph {
    /// The gradient for each operand of the [`Op::WithGrad`] at `id`. The first operand has none.
    pub(super) fn apply_custom_rule<'g>(
        &'g self,
        id: NodeId,
        gradient: Tensor<'g>,
        inputs: &[Tensor<'g>],
        value: Tensor<'g>,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Recorded<Vec<Option<Tensor<'g>>>> {
        let CustomRule { function, inputs: count, context: given, is_built_in } =
            self.state.borrow().custom_rules[&id].clone();
        // With no origin set, each op of the rule has its own line, in dumps and in mistakes.
        let gradients = self.block(
            |context, origin| {
                let phase = origin.as_ref().map_or(context.phase, |origin| origin.phase);
                origin.take_if(|_| !is_built_in);
                *context = BlockContext {
                    phase,
                    round: context.round,
                    blocks: std::mem::take(&mut context.blocks),
                    loops: std::mem::take(&mut context.loops),
                    ..given
                };
            },
            || function(gradient, inputs, value),
        );
        let checked = self.attempt("with_grad", || {
            if gradients.len() != count {
                return Err(Mistake::argument("a gradient rule has to return one gradient for each input"));
            }
            let each = inputs.iter().zip(gradients).enumerate().map(|(number, (input, gradient))| {
                if !is_wanted(number) {
                    return Ok(None);
                }
                let dims = input.dims()?;
                let found = self.own(gradient)?.expect_float()?.dims()?;
                if found != dims {
                    let mistake = Mistake::shape(format!("a gradient of shape {dims:?} for input {number}"), &found);
                    return Err(mistake.advise("sum it over the axes that the input was broadcast along"));
                }
                Ok(Some(gradient.cast(input.dtype())))
            });
            [Ok(None)].into_iter().chain(each).chain(inputs[count..].iter().map(|_| Ok(None))).collect()
        });
        checked.ok_or(Mistake::Earlier)
    }
}
