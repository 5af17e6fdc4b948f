//! Printing from inside a step. A print is a hidden output, which the runtime shows when it retires the launch.

use super::{Mistake, Recorded, Tensor};
use crate::base::DType;

const PREFIX: &str = "refrain.print.";
const MAX_LABEL_BYTES: usize = 1 << 10;

/// The label of the print that has this output, if it is one.
pub(crate) fn printed_label(output: &str) -> Option<&str> {
    Some(output.strip_prefix(PREFIX)?.split_once('.')?.1)
}

impl Tensor<'_> {
    /// Prints this tensor to standard error at each launch, for debugging, and returns it.
    ///
    /// Lines come in the order of the launches, and within one in the order of recording. They appear once the host has seen
    /// the launch end, at the latest at the next [`sync`](crate::Engine::sync), and also if it fails a check. In a
    /// [`when`](crate::Graph::when) block, only launches that take it print. The whole tensor is copied to the host.
    ///
    /// ```
    /// # use refrain::{DType, Graph};
    /// # let g = Graph::new();
    /// let hidden = g.input("x", DType::F32, [2]).relu().print("hidden"); // launch 1: hidden = f32[2] [0.0, 1.5]
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn print(self, label: impl AsRef<str>) -> Self {
        let graph = self.graph();
        graph.attempt("print", || {
            let is_conditional = !graph.state.borrow().context.blocks.is_empty();
            self.add_print(label.as_ref(), is_conditional.then(|| graph.ones(DType::Bool, [])))
        });
        self
    }

    /// The same value, whose gradient is [printed](Self::print) when a backward pass reaches it.
    #[track_caller]
    pub fn print_grad(self, label: impl AsRef<str>) -> Self {
        let label = label.as_ref().to_owned();
        self.graph().call("print_grad", || Ok(self.with_grad([self], move |gradient, _, _| [gradient.print(&label)])))
    }

    /// Adds a print that takes place only in launches where `taken` is true.
    pub(crate) fn add_print(self, label: &str, taken: Option<Self>) -> Recorded<()> {
        if label.len() > MAX_LABEL_BYTES {
            return Err(Mistake::argument(format!("a label has at most {MAX_LABEL_BYTES} bytes")));
        }
        let graph = self.graph();
        let name = format!("{PREFIX}{}.{label}", graph.state.borrow().trace.outputs.len());
        graph.add_output(name.clone(), graph.own(self)?)?;
        taken.map_or(Ok(()), |taken| graph.try_flag(&name, taken))
    }
}
