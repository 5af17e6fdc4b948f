//! `StepCache`: an LRU cache of steps, for inputs whose shapes vary.

use std::collections::BTreeMap;
use std::fmt;

use crate::base::{Error, Number, Result};
use crate::graph::Graph;
use crate::runtime::{Engine, Step};

/// Builds a step for each key on demand, and keeps those that were used last.
///
/// The key is whatever decides the graph, such as the rows of a short last batch or a length bucket.
/// All the steps share the engine's variables and workspace.
///
/// ```
/// # use refrain::{DType, Device, Engine, StepCache};
/// let engine = Engine::new(Device::best()?)?;
/// let mut steps = StepCache::new(&engine, 4, |g, &len: &usize| {
///     g.output("sum", g.input("x", DType::F32, [len]).sum_all() * g.scalar("scale", DType::F32));
/// });
/// steps.set("scale", 2.0)?;
/// for batch in [1.0_f32, 2.0, 3.0, 4.0, 5.0].chunks(3) {
///     let step = steps.get(batch.len())?;
///     step.feed("x", batch)?;
///     assert_eq!(step.replay()?.item::<f32>("sum")?, 2.0 * batch.iter().sum::<f32>());
/// }
/// # Ok::<(), refrain::Error>(())
/// ```
pub struct StepCache<K, F> {
    engine: Engine,
    capacity: usize,
    record: F,
    /// From the least to the most recently used.
    steps: Vec<(K, Step)>,
    scalars: BTreeMap<String, Number>,
}

impl<K: PartialEq, F: FnMut(&Graph, &K)> StepCache<K, F> {
    /// A cache of at most `capacity` steps, whose graphs `record` fills.
    pub fn new(engine: &Engine, capacity: usize, record: F) -> Self {
        Self { engine: engine.clone(), capacity, record, steps: Vec::new(), scalars: BTreeMap::new() }
    }

    /// Sets a scalar of every step, also of those that are built later. Setting it on one step alone
    /// would leave the others with an old value.
    #[track_caller]
    pub fn set(&mut self, name: &str, value: impl Into<Number>) -> Result<()> {
        let value = value.into();
        for (_, step) in &mut self.steps {
            step.set(name, value)?;
        }
        self.scalars.insert(name.to_owned(), value);
        Ok(())
    }

    /// The step for `key`, which is built if need be.
    ///
    /// To make room, it waits for the launches of the step that was used longest ago. If that step
    /// has a failure or a lost launch to report, this call returns the error in its place.
    #[track_caller]
    pub fn get(&mut self, key: K) -> Result<&mut Step> {
        if self.capacity == 0 {
            let reason = "a capacity of 0 holds no step".to_owned();
            return Err(Error::argument("StepCache", reason));
        }
        let entry = match self.steps.iter().position(|(cached_key, _)| *cached_key == key) {
            Some(index) => self.steps.remove(index),
            None => {
                let graph = Graph::new();
                (self.record)(&graph, &key);
                graph.check()?;
                if self.steps.len() == self.capacity {
                    self.steps[0].1.finish()?;
                    self.steps.remove(0);
                }
                let mut step = self.engine.capture(&graph)?;
                let rejected =
                    self.scalars.iter().find_map(|(name, &value)| Some((name.clone(), step.set(name, value).err()?)));
                if let Some((name, error)) = rejected {
                    // No step could check this scalar when it was set. Drop it, or every later build would fail too.
                    self.scalars.remove(&name);
                    return Err(error);
                }
                (key, step)
            }
        };
        Ok(&mut self.steps.push_mut(entry).1)
    }
}

impl<K, F> fmt::Debug for StepCache<K, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StepCache({} of {} steps)", self.steps.len(), self.capacity)
    }
}
