//! Values for a graph's inputs and scalars, for programs that do not know the graph in advance.

use std::collections::{BTreeSet, HashMap};

use crate::base::{DType, Error, HostTensor, Number, Result, Site, Value, random, zeroed_bytes};
use crate::graph::{CheckKind, Graph, Op, Port, Trace};
use crate::runtime::Step;

#[derive(Clone, Debug)]
struct Feed {
    port: Port,
    is_scalar: bool,
    /// The exclusive upper bound for generated integers, if they are used as indices.
    bound: Option<usize>,
    /// The values, in the port's type. They have the port's shape, or one more leading axis of batches.
    values: Option<HostTensor>,
}

/// Values for the inputs and scalars of one graph. Each is either the same at every step, or has one batch for each
/// step.
///
/// ```
/// # use refrain::{DType, Device, Engine, Graph, HostTensor, inspect::Feeds};
/// let g = Graph::new();
/// g.output("y", g.input("x", DType::F32, [2]).sum_all() * g.scalar("scale", DType::F32));
///
/// let mut feeds = Feeds::new(&g)?;
/// feeds.feed("x", &HostTensor::new(&[1.0, 2.0, 3.0, 4.0], [2, 2])?)?; // two batches, in f64
/// feeds.set("scale", 10)?;
/// let mut step = Engine::new(Device::best()?)?.capture(&g)?;
/// feeds.supply(&mut step, 1)?;
/// assert_eq!(step.replay()?.item::<f32>("y")?, 70.0);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Feeds {
    feeds: Vec<Feed>,
    index_by_name: HashMap<String, usize>,
    /// The indices of the feeds that have a batch for each step.
    batched: BTreeSet<usize>,
}

impl Feeds {
    /// No values yet, for the inputs and scalars of `graph`.
    pub fn new(graph: &Graph) -> Result<Self> {
        let trace = graph.trace()?;
        let bounds = index_bounds(&trace);
        let inputs = trace.inputs.iter().enumerate().map(|(index, port)| (port, Op::Input(index)));
        let ports = inputs.chain(trace.scalars.iter().enumerate().map(|(index, port)| (port, Op::Scalar(index))));
        let feed = |(port, op): (&Port, Op)| Feed {
            port: port.clone(),
            is_scalar: matches!(op, Op::Scalar(_)),
            bound: bounds.get(&op).copied(),
            values: None,
        };
        let feeds: Vec<_> = ports.map(feed).collect();
        Ok(Self {
            index_by_name: feeds.iter().map(|feed| feed.port.name.clone()).zip(0..).collect(),
            feeds,
            batched: BTreeSet::new(),
        })
    }

    /// Gives an input or a scalar its values, [converted](HostTensor::convert) to its type. With one more leading axis
    /// they are one batch for each step. All such feeds must have the same number of batches.
    #[track_caller]
    pub fn feed(&mut self, name: &str, values: &HostTensor) -> Result<()> {
        let what = format!("feeding {name:?}");
        let at = Site::caller();
        let Some(&index) = self.index_by_name.get(name) else {
            return Err(Error::unknown("input or scalar", name, self.feeds.iter().map(|feed| feed.port.name()), at));
        };
        let Port { dtype, shape, .. } = &self.feeds[index].port;
        let other_batches = self
            .batched
            .iter()
            .filter(|&&other| other != index)
            .map(|&other| &self.feeds[other])
            .find_map(|feed| Some((&feed.port.name, feed.batches()?)));
        let expected = match (values.shape().strip_suffix(&shape[..]), other_batches) {
            (Some(&[batches]), Some((other, count))) if batches != count => {
                Some(format!("{count} batches, as {other:?} has"))
            }
            (Some([] | [(1..)]), _) => None,
            _ => Some(format!("shape {shape:?}, or that after an axis of one or more steps")),
        };
        if let Some(expected) = expected {
            return Err(Error::ShapeMismatch { what, expected, found: values.shape().to_vec(), advice: None, at });
        }
        self.feeds[index].values = Some(values.convert(*dtype).map_err(|error| match error {
            Error::InvalidArgument { reason, .. } => Error::InvalidArgument { what, reason, at },
            other => other,
        })?);
        if self.feeds[index].batches().is_some() {
            self.batched.insert(index)
        } else {
            self.batched.remove(&index)
        };
        Ok(())
    }

    /// Gives a scalar one value for every step.
    #[track_caller]
    pub fn set(&mut self, name: &str, value: impl Into<Number>) -> Result<()> {
        let (dtype, bytes) = match value.into().0 {
            Value::Float(x) => (DType::F64, x.to_ne_bytes()),
            Value::Int(x) => (DType::I64, x.to_ne_bytes()),
        };
        self.feed(name, &HostTensor::from_bytes(dtype, &[], bytes.into()))
    }

    /// The inputs and scalars that have no values yet.
    pub fn missing(&self) -> impl Iterator<Item = &Port> {
        self.feeds.iter().filter(|feed| feed.values.is_none()).map(|feed| &feed.port)
    }

    /// Generates deterministic values for everything that is [`missing`](Self::missing). Float inputs are uniform in
    /// `[0, 1)`. Integer inputs are valid indices where they are used as indices, and otherwise 0 or 1. A float scalar
    /// is 0.001. Any other scalar is 1, or 0 if 1 would be an invalid index.
    pub fn make_up(&mut self) -> Result<()> {
        for Feed { port, is_scalar, bound, values } in self.feeds.iter_mut().filter(|feed| feed.values.is_none()) {
            let mut bytes = zeroed_bytes(port.bytes())?;
            let name_hash = random::name_bits(&port.name);
            for (position, slot) in (0..).zip(bytes.chunks_exact_mut(port.dtype.size())) {
                let bits = random::bits(0, name_hash, position);
                let value = match (*is_scalar, port.dtype.is_float()) {
                    (true, true) => Value::Float(1e-3),
                    (true, false) => Value::Int(bound.is_none_or(|bound| bound > 1).into()),
                    (false, true) => Value::Float(random::fraction(bits, random::precision(port.dtype))),
                    (false, false) => Value::Int((bits % bound.unwrap_or(2).clamp(1, i32::MAX as usize) as u64) as i64),
                };
                value.write(port.dtype, slot);
            }
            *values = Some(HostTensor::from_bytes(port.dtype, &port.shape, bytes));
        }
        Ok(())
    }

    /// The number of batches, if any feed has one for each step.
    pub fn batches(&self) -> Option<usize> {
        self.feeds[*self.batched.first()?].batches()
    }

    /// Feeds and sets the values for step `step_index`, counted from 0. After the last batch it wraps around to the
    /// first.
    #[track_caller]
    pub fn supply(&self, step: &mut Step, step_index: usize) -> Result<()> {
        for feed in &self.feeds {
            let name = || feed.port.name.clone();
            let at = Site::caller();
            match (feed.bytes(step_index), feed.is_scalar) {
                (Some(bytes), true) => step.set(&feed.port.name, Number(Value::read(feed.port.dtype, bytes)))?,
                (Some(bytes), false) => step.feed_bytes(&feed.port, bytes)?,
                (None, true) => return Err(Error::ScalarNotSet { name: name(), at }),
                (None, false) => return Err(Error::InputNotSet { name: name(), at }),
            }
        }
        Ok(())
    }

    /// The bytes that step `step_index` is given for `name`.
    pub(super) fn bytes(&self, name: &str, step_index: usize) -> Option<&[u8]> {
        self.feeds[*self.index_by_name.get(name)?].bytes(step_index)
    }
}

impl Feed {
    fn batches(&self) -> Option<usize> {
        self.values
            .as_ref()
            .filter(|values| values.shape().len() > self.port.shape.len())
            .map(|values| values.shape()[0])
    }

    fn bytes(&self, step: usize) -> Option<&[u8]> {
        Some(
            &self.values.as_ref()?.bytes()[step % self.batches().unwrap_or(1) * self.port.bytes()..]
                [..self.port.bytes()],
        )
    }
}

/// For each input and scalar that reaches an index check, the smallest bound of those checks. For a size, or if arithmetic
/// lies on the way, the valid values are unknown, so the bound is 1: zero is the likeliest to be valid.
fn index_bounds(trace: &Trace) -> HashMap<Op, usize> {
    let dag = &trace.dag;
    let mut port_bounds = HashMap::new();
    let mut bounds = vec![usize::MAX; dag.len()];
    for check in &trace.checks {
        let bound = match check.kind {
            CheckKind::Index { bound } => bound,
            CheckKind::Capacity { .. } => 1,
            CheckKind::Finite | CheckKind::Divisor | CheckKind::Required { .. } => continue,
        };
        bounds[check.witness.index()] = bound.min(bounds[check.witness.index()]);
    }
    for id in dag.ids().rev().filter(|&id| dag[id].dtype.is_integer()) {
        let operand_bound = match (&dag[id].op, bounds[id.index()]) {
            (_, usize::MAX) => continue,
            (op @ (Op::Input(_) | Op::Scalar(_)), bound) => *port_bounds.entry(op.clone()).or_insert(bound),
            (Op::View(_) | Op::Cast | Op::Detach | Op::Select | Op::Gate | Op::Concat { .. }, bound) => bound,
            _ => 1,
        };
        dag.operands(id)
            .iter()
            .for_each(|operand| bounds[operand.index()] = operand_bound.min(bounds[operand.index()]));
    }
    port_bounds
}
