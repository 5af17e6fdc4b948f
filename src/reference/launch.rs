//! Interprets a whole step, op by op.

use std::collections::HashMap;

use crate::base::{Result, Value};
use crate::graph::{Init, Op, SEED, Trace};

/// The reference's counterpart of an engine.
#[derive(Default)]
pub(crate) struct Interpreter {
    pub variables: HashMap<String, Vec<Value>>,
    launches: u64,
}

impl Interpreter {
    pub fn new(seed: u64) -> Self {
        Self { variables: HashMap::from([(SEED.to_owned(), vec![Value::Int(seed as i64)])]), launches: 0 }
    }

    /// Runs `trace` once on the named inputs and scalars, and returns its outputs in order.
    pub fn launch(&mut self, trace: &Trace, fed: &HashMap<String, Vec<Value>>) -> Result<Vec<Vec<Value>>> {
        let outlined = crate::graph::outline(trace).expect("its loops are whole");
        let trace = outlined.as_ref().unwrap_or(trace);
        self.declare(trace);
        self.launches += 1;
        let dag = &trace.dag;
        let mut values: Vec<Vec<Value>> = Vec::with_capacity(dag.len());
        for id in dag.ids() {
            let elements = match dag[id].op {
                Op::Input(number) => fed[&trace.inputs[number].name].clone(),
                Op::Scalar(number) => fed[&trace.scalars[number].name].clone(),
                Op::Read(number) => self.variables[&trace.variables[number].port.name].clone(),
                _ => {
                    let operands: Vec<_> =
                        dag.operands(id).iter().map(|&x| (&dag[x], values[x.index()].as_slice())).collect();
                    super::evaluate(&dag[id], &operands)
                }
            };
            values.push(elements);
        }
        for check in &trace.checks {
            if let Some(position) = values[check.failed.index()].iter().position(|failed| failed.is_true()) {
                return Err(check.error(self.launches, position, values[check.witness.index()][position].int()));
            }
        }
        for &(number, id) in &trace.updates {
            self.variables.insert(trace.variables[number].port.name.clone(), values[id.index()].clone());
        }
        Ok(trace.outputs.iter().map(|(_, id)| values[id.index()].clone()).collect())
    }

    fn declare(&mut self, trace: &Trace) {
        let seed = self.variables[SEED][0].int() as u64;
        for variable in &trace.variables {
            let port = &variable.port;
            let initial = match (&variable.init, variable.init.generate(port, seed)) {
                (Init::CopyOf(source), _) => {
                    self.variables[source].iter().map(|value| value.cast(port.dtype)).collect()
                }
                (_, values) => values.expect("only a copy has no values of its own").values().collect(),
            };
            self.variables.entry(port.name.clone()).or_insert(initial);
        }
    }
}
