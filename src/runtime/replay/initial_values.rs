//! Gives a new variable the value of its `Init`. The device draws random values itself, and others pass through a
//! small buffer, so the host holds a second copy only of an orthogonal matrix.

use crate::backend::{Span, cpu};
use crate::base::{Result, Value, zeroed_bytes};
use crate::formats::floats;
use crate::graph::{Init, SEED, Variable, orthogonal};
use crate::runtime::Engine;
use crate::runtime::variables::StoredVariable;

/// The elements that pass through the host at once.
const CHUNK: usize = 1 << 19;

/// Initialises the new variables of one build.
pub(super) struct InitialValues<'a> {
    engine: &'a Engine,
    /// The engine's seed, once it has been read.
    seed: Option<u64>,
}

impl<'a> InitialValues<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, seed: None }
    }

    /// `find` gives the source of a copy.
    ///
    /// # Safety
    /// `memory` has the variable's size, and no launch uses it. The engine has compiled a plan.
    pub unsafe fn write<'v>(
        &mut self,
        Variable { port, init, .. }: &Variable,
        memory: &Span,
        find: impl FnOnce(&String) -> &'v StoredVariable,
    ) -> Result<()> {
        let backend = self.engine.backend();
        let dtype = port.dtype;
        // `fill` gets the position of a chunk's first element, and the bytes of the chunk before.
        let in_chunks = |fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>| {
            let mut buffer = zeroed_bytes(port.count().min(CHUNK) * dtype.size())?;
            (0..port.count()).step_by(CHUNK).try_for_each(|first| {
                let chunk = &mut buffer[..CHUNK.min(port.count() - first) * dtype.size()];
                fill(first, chunk)?;
                // SAFETY: passed on from the caller.
                unsafe { backend.write(&memory.slice(first * dtype.size(), chunk.len()), chunk) }
            })
        };
        match init {
            _ if port.count() == 0 => Ok(()),
            Init::OutOfMemory(_)
            | Init::XavierUniform { .. }
            | Init::XavierNormal { .. }
            | Init::KaimingUniform { .. }
            | Init::KaimingNormal { .. } => unreachable!("recording refuses or replaces it"),
            Init::Zeros => in_chunks(&mut |_, _| Ok(())),
            Init::Constant(value) => in_chunks(&mut |first, chunk| {
                if first == 0 {
                    chunk.chunks_exact_mut(dtype.size()).for_each(|slot| Value::Float(*value).write(dtype, slot));
                }
                Ok(())
            }),
            Init::Orthogonal { gain } => {
                let normal = init.random_fill(port, self.seed()?).expect("it is random");
                let values = orthogonal(port, *gain, &normal, cpu::thread_count())?;
                // SAFETY: passed on from the caller.
                unsafe { backend.write(memory, values.bytes()) }
            }
            Init::Uniform { .. } | Init::Normal { .. } | Init::TruncNormal { .. } => {
                let fill = init.random_fill(port, self.seed()?).expect("it is random");
                // SAFETY: passed on from the caller.
                unsafe { backend.draw(memory, &fill) }
            }
            // SAFETY: passed on from the caller, and recording has checked the number of values.
            Init::Values(values) if values.dtype() == dtype => unsafe { backend.write(memory, values.bytes()) },
            Init::Values(values) => in_chunks(&mut |first, chunk| {
                let size = values.dtype().size();
                let bytes = &values.bytes()[first * size..][..chunk.len() / dtype.size() * size];
                // Recording has checked that the values fit. Unlike a cast, this rounds an `f64` only once.
                let pairs = bytes.chunks_exact(size).zip(chunk.chunks_exact_mut(dtype.size()));
                pairs.for_each(|(element, slot)| Value::read(values.dtype(), element).write(dtype, slot));
                Ok(())
            }),
            Init::CopyOf(name) => {
                let source = find(name);
                let size = source.port.dtype.size();
                let mut buffer = zeroed_bytes(port.count().min(CHUNK) * size)?;
                let mut queue = self.engine.queue()?;
                queue.retire_through(u64::MAX)?;
                in_chunks(&mut |first, chunk| {
                    let bytes = &mut buffer[..chunk.len() / dtype.size() * size];
                    // SAFETY: the queue is empty, and stays so while it is locked.
                    let copied = unsafe { backend.read(&source.memory.slice(first * size, bytes.len()), bytes) };
                    queue.or_device_lost(copied)?;
                    // A copy is a cast, so what overflows is infinite.
                    _ = floats::convert(source.port.dtype, bytes, dtype, chunk);
                    Ok(())
                })
            }
        }
    }

    fn seed(&mut self) -> Result<u64> {
        match self.seed {
            Some(seed) => Ok(seed),
            None => Ok(*self.seed.insert(self.engine.read_integer(&mut *self.engine.queue()?, SEED)? as u64)),
        }
    }
}
