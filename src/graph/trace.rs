//! A finished recording: the DAG, with its inputs, outputs, variables, updates and checks.

use super::{Dag, Init, NodeId, Op, Origin, Share};
use crate::base::{DType, Error, Shape, SharedSort, Site, shape};
use std::collections::HashMap;

/// The variable that holds the generator's seed.
pub(crate) const SEED: &str = "refrain.seed";
/// The variable that counts the committed launches that drew random numbers.
pub(crate) const DRAWS: &str = "refrain.draws";

/// The hidden output that says whether the `when` blocks around an output were taken.
pub(crate) fn taken_flag(output: &str) -> String {
    format!("refrain.taken.{output}")
}

/// The name, type and shape of an input, scalar, output or variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub(crate) name: String,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
}

impl Port {
    /// The name that it was declared with, by which a step is fed or a run is read.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn count(&self) -> usize {
        shape::count(&self.shape)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count() * self.dtype.size()
    }

    /// Checks that a caller's elements have this port's type. `kind` says what the port is.
    pub(crate) fn expect_dtype(&self, kind: &str, found: DType, at: &Site) -> Result<(), Error> {
        if found == self.dtype {
            return Ok(());
        }
        let what = format!("{kind} {:?}", self.name);
        let mut advice = format!("use elements of type `{}`", self.dtype);
        if matches!(found, DType::F64 | DType::I32) {
            advice += &format!(" (Rust takes a bare literal for `{found}`)");
        }
        Err(Error::DTypeMismatch {
            what,
            expected: self.dtype.to_string(),
            found,
            advice: Some(advice),
            at: at.clone(),
        })
    }

    /// Checks the type that a caller wants to read. `otherwise` says how to get converted values.
    pub(crate) fn expect_read_as(
        &self,
        kind: &str,
        wanted: DType,
        otherwise: impl Fn() -> String,
        at: &Site,
    ) -> Result<(), Error> {
        let mut result = self.expect_dtype(kind, wanted, at);
        if let Err(Error::DTypeMismatch { advice, .. }) = &mut result {
            *advice = Some(format!("use elements of type `{}`, or convert them with {}", self.dtype, otherwise()));
        }
        result
    }

    /// Checks that a caller's elements fill this port exactly, flat or in its own shape.
    pub(crate) fn expect(&self, kind: &str, dtype: DType, found: &[usize], at: &Site) -> Result<(), Error> {
        self.expect_dtype(kind, dtype, at)?;
        if found == [self.count()] || *found == *self.shape {
            return Ok(());
        }
        Err(Error::ShapeMismatch {
            what: format!("{kind} {:?}", self.name),
            expected: format!("shape {:?} ({} elements)", self.shape, self.count()),
            found: found.to_vec(),
            advice: (kind == "input").then(|| {
                "shapes are fixed, so pad the batch, or keep a step for each shape in a `StepCache`".to_owned()
            }),
            at: at.clone(),
        })
    }
}

/// What a variable is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Param,
    State,
    /// Not saved in checkpoints.
    Data,
    /// In pinned memory. Only gathers read it, and only a [`RowWrite`] changes it.
    Table,
    /// A rounded copy: the parameter that its `init` names, in 16 bits. Only the compiler declares it.
    Copy,
}

impl Role {
    /// The method of `Graph` that declares it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Param => "param",
            Self::State => "state",
            Self::Data => "data",
            Self::Table => "table",
            Self::Copy => "rounded copy",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub port: Port,
    pub init: Init,
    pub role: Role,
    pub site: Site,
    pub aliases: TiedNames,
    /// If it is sharded. `port` then describes the rank's memory, and `init` still the whole variable.
    pub share: Option<Share>,
}

/// The other names that a tied weight has in checkpoints.
#[derive(Clone, Debug, Default)]
pub(crate) struct TiedNames {
    pub certain: Vec<String>,
    /// Names that may be the weight's. A load takes one only if the file has no other key for the variable, and that
    /// one alone has its shape.
    pub possible: Vec<String>,
}

impl TiedNames {
    /// Adds the names of `other` that are new.
    pub fn merge(&mut self, other: &Self) {
        for (own, other) in [(&mut self.certain, &other.certain), (&mut self.possible, &other.possible)] {
            own.extend_from_slice(other);
            own.order_by(Ord::cmp);
            own.dedup();
        }
    }
}

impl Variable {
    /// Its port as it was declared, even if it is sharded.
    pub fn whole(&self) -> Port {
        Share::whole(self.share.as_ref(), &self.port)
    }

    /// For a rounded copy, the name of its parameter.
    pub fn original(&self) -> Option<&str> {
        match (&self.init, self.role) {
            (Init::CopyOf(name), Role::Copy) => Some(name),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CheckKind {
    Index { bound: usize },
    Capacity { capacity: usize },
    Finite,
    Divisor,
    Required { message: String },
}

/// A condition that fails the whole launch. Of several failures, the first recorded is reported.
#[derive(Clone, Debug)]
pub(crate) struct RecordedCheck {
    pub kind: CheckKind,
    /// A mask that is true where the check fails.
    pub failed: NodeId,
    /// An `i64` tensor of the mask's shape, whose element is reported with the failure.
    pub witness: NodeId,
    pub origin: Origin,
}

impl RecordedCheck {
    pub fn error(&self, launch: u64, position: usize, witness: i64) -> Error {
        let node = self.origin.to_string();
        match self.kind.clone() {
            CheckKind::Required { message } => Error::RequirementFailed { node, message, launch },
            CheckKind::Index { bound } => Error::IndexOutOfRange { node, position, index: witness, bound, launch },
            CheckKind::Capacity { capacity } => Error::CapacityExceeded { node, size: witness, capacity, launch },
            CheckKind::Finite => Error::NotFinite { node, position, launch },
            CheckKind::Divisor => Error::DivisionByZero { node, position, launch },
        }
    }
}

/// Replaces rows of a table when the launch commits. The last of duplicate rows wins, and a row out of range is
/// skipped.
#[derive(Clone, Debug)]
pub(crate) struct RowWrite {
    pub variable: usize,
    /// An `i64` for each row of the values.
    pub rows: NodeId,
    pub values: NodeId,
    pub origin: Origin,
}

/// What is known of a step whose variables are PyTorch's tensors. Their owner may write them between launches, and they
/// start at multiples of 16 bytes only. The step's outputs go to device memory.
#[derive(Clone, Debug)]
pub(crate) struct Borrowing {
    /// For each input, whether it is fed from device memory.
    pub device_inputs: Vec<bool>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Trace {
    pub dag: Dag,
    pub inputs: Vec<Port>,
    pub scalars: Vec<Port>,
    pub variables: Vec<Variable>,
    pub outputs: Vec<(Port, NodeId)>,
    /// The next value of each variable that changes, by the variable's number.
    pub updates: Vec<(usize, NodeId)>,
    /// In the order in which they take place.
    pub writes: Vec<RowWrite>,
    pub checks: Vec<RecordedCheck>,
    /// Whether ranks capture it together even without a collective, so that its variables start as rank 0's.
    pub is_shared: bool,
    pub borrowing: Option<Borrowing>,
    /// For each [`Op::SliceScatter`] that writes in place, the node whose buffer it shares. Only the compiler's last
    /// rewrite fills this.
    pub buffer_owners: HashMap<NodeId, NodeId>,
}

impl Trace {
    /// Whether a launch can change a variable.
    pub fn commits(&self) -> bool {
        !self.updates.is_empty() || !self.writes.is_empty()
    }

    pub fn is_table(&self, id: NodeId) -> bool {
        matches!(self.dag[id].op, Op::Read(number) if self.variables[number].role == Role::Table)
    }

    /// The nodes that outputs, checks and writes of rows need.
    pub fn observed(&self) -> impl Iterator<Item = NodeId> {
        let checks = self.checks.iter().flat_map(|check| [check.failed, check.witness]);
        self.outputs
            .iter()
            .map(|&(_, id)| id)
            .chain(checks)
            .chain(self.writes.iter().flat_map(|write| [write.rows, write.values]))
    }

    /// The nodes that have an effect: the [`observed`](Self::observed) ones, and the updates.
    pub fn roots(&self) -> impl Iterator<Item = NodeId> {
        self.observed().chain(self.updates.iter().map(|&(_, id)| id))
    }

    /// The same recording over another DAG. `renumber` maps each root to its node there.
    pub fn with_dag(&self, dag: Dag, renumber: impl Fn(NodeId) -> NodeId) -> Self {
        let checks = self.checks.iter().map(|check| RecordedCheck {
            failed: renumber(check.failed),
            witness: renumber(check.witness),
            ..check.clone()
        });
        let writes = self.writes.iter().map(|write| RowWrite {
            rows: renumber(write.rows),
            values: renumber(write.values),
            ..write.clone()
        });
        Self {
            dag,
            is_shared: self.is_shared,
            borrowing: self.borrowing.clone(),
            buffer_owners: HashMap::new(),
            writes: writes.collect(),
            inputs: self.inputs.clone(),
            scalars: self.scalars.clone(),
            variables: self.variables.clone(),
            outputs: self.outputs.iter().map(|(port, id)| (port.clone(), renumber(*id))).collect(),
            updates: self.updates.iter().map(|&(variable, id)| (variable, renumber(id))).collect(),
            checks: checks.collect(),
        }
    }
}
