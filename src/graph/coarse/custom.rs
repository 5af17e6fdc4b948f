//! A user's op as a node. `graph/custom.rs` has the builder by which users define one.

use super::{Backprop, Coarse, CoarseOp};
use crate::base::Value;
use crate::graph::infer::{Declared, Inferred, Misfit, require};
use crate::graph::naive::{ErrorModel, Evaluated};
use crate::graph::{Custom, Mistake, Node, Port, Recorded, Setting, SettingReader, Tensor, TensorType};

/// One output of a user's op, whose operands are the op's inputs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CustomPart {
    pub op: Custom,
    pub output: usize,
}

impl CoarseOp for CustomPart {
    fn name(&self) -> &'static str {
        "custom"
    }

    fn signature(&self) -> &'static str {
        "takes the inputs that it was defined with"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let inputs = &self.op.inputs;
        require(operands.len() == inputs.len())?;
        require(operands.iter().zip(inputs).all(|(operand, port)| operand.is(port.dtype, &port.shape)))?;
        let port = self.op.outputs.get(self.output).ok_or(Misfit::Operands)?;
        Ok(TensorType::new(port.dtype, &port.shape))
    }

    /// Its code is in the user's program, so no file can hold it.
    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    fn read<R: SettingReader>(_: usize, _: &mut R) -> Result<Self, R::Error> {
        unreachable!("it has no words")
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        vec![("name", Setting::Text(self.op.name.clone())), ("output", Setting::Integer(self.output))]
    }

    /// A rule that the user has given is an `Op::WithGrad` above this node, so the backward pass never gets here.
    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        Err(Mistake::argument(format!(
            "output {} of {:?} has no gradient; give it one with `gradient` or `with_grad`, or `detach` it",
            self.output, self.op.name
        )))
    }

    /// Runs the op's CPU version. If that fails, the values are NaN or 0.
    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let op = &self.op;
        let aligned = |port: &Port| vec![0_u64; port.bytes().div_ceil(8)];
        let mut inputs: Vec<_> = op.inputs.iter().map(aligned).collect();
        let mut outputs: Vec<_> = op.outputs.iter().map(aligned).collect();
        let input_bytes = inputs.iter_mut().zip(operands).map(|(words, (node, values))| {
            let bytes = &mut bytemuck::cast_slice_mut(words)[..node.bytes()];
            for (slot, value) in bytes.chunks_exact_mut(node.dtype.size()).zip(*values) {
                value.write(node.dtype, slot);
            }
            &*bytes
        });
        let output_bytes = outputs.iter_mut().zip(&op.outputs);
        let output_bytes = output_bytes.map(|(words, port)| &mut bytemuck::cast_slice_mut(words)[..port.bytes()]);
        if op.run(input_bytes, output_bytes).is_err() {
            return vec![Value::Float(f64::NAN); result.count()];
        }
        let bytes = &bytemuck::cast_slice(&outputs[self.output])[..result.bytes()];
        bytes.chunks_exact(result.dtype.size()).map(|element| Value::read(result.dtype, element)).collect()
    }

    fn error_model(&self, _: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Unknown
    }

    /// A build runs no code of the user's.
    fn is_foldable(&self) -> bool {
        false
    }

    fn first_part(&self) -> Option<Coarse> {
        Some(Coarse::Custom(Self { op: self.op.clone(), output: 0 }))
    }
}
