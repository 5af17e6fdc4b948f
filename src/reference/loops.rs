//! Runs a loop's body trip by trip.

use super::evaluate;
use crate::base::Value;
use crate::graph::naive::Evaluated;
use crate::graph::{Binary, LoopEntry, LoopExit, LoopPart, Op, scalar};

pub(super) fn exit_of(LoopPart { body, exit }: &LoopPart, operands: &[Evaluated<'_>]) -> Vec<Value> {
    let dag = &body.trace.dag;
    let own = &dag[body.exit_value(*exit)];
    let mut entries = Vec::from_iter(operands.iter().map(|(_, values)| values.to_vec()));
    let mut result = vec![Value::zero(own.dtype); body.exit_type(*exit).shape.iter().product()];
    for step in 0..body.trips {
        if body.condition().is_some_and(|entry| !entries[entry][0].is_true()) {
            break;
        }
        let trip = if body.reversed { body.trips - 1 - step } else { step };
        let mut values: Vec<Vec<Value>> = Vec::with_capacity(dag.len());
        for id in dag.ids() {
            let count = dag[id].count();
            values.push(match body.entry_of(id) {
                Some(entry) if body.entries[entry] == LoopEntry::Row => {
                    entries[entry][trip * count..][..count].to_vec()
                }
                Some(entry) => entries[entry].clone(),
                None if dag[id].op == Op::Read(0) => vec![Value::Int(trip as i64)],
                None => evaluate(
                    &dag[id],
                    &Vec::from_iter(dag.operands(id).iter().map(|&x| (&dag[x], &values[x.index()][..]))),
                ),
            });
        }
        for (number, &kind) in body.exits.iter().enumerate() {
            let given = &values[body.exit_value(number).index()];
            match kind {
                LoopExit::Last(entry) => entries[entry].clone_from(given),
                _ if number != *exit => {}
                LoopExit::Stack => result[trip * given.len()..][..given.len()].copy_from_slice(given),
                LoopExit::Total => {
                    result.iter_mut().zip(given).for_each(|(sum, &term)| *sum = scalar::binary(Binary::Add, *sum, term))
                }
            }
        }
    }
    if let LoopExit::Last(entry) = body.exits[*exit] { entries.swap_remove(entry) } else { result }
}
