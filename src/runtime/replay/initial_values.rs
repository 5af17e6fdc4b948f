//! Gives a new variable the value of its `Init`. The device draws the random values of a whole variable itself, and
//! others pass through a small buffer, so the host holds a second copy only of an orthogonal matrix.

use crate::backend::cpu;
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
    /// `stored` is the variable's memory, and no launch uses it. The engine has compiled a plan.
    pub unsafe fn write<'v>(
        &mut self,
        variable: &Variable,
        stored: &StoredVariable,
        find: impl FnOnce(&String) -> &'v StoredVariable,
    ) -> Result<()> {
        let backend = self.engine.backend();
        let (port, init, memory, own) = (&variable.whole(), &variable.init, &stored.memory, stored.elements());
        let dtype = port.dtype;
        let own_bytes = own.start * dtype.size()..own.end * dtype.size();
        // `fill` gets the position of a chunk's first element, and the bytes of the chunk before.
        let in_chunks = |fill: &mut dyn FnMut(usize, &mut [u8]) -> Result<()>| {
            let mut buffer = zeroed_bytes(own.len().min(CHUNK) * dtype.size())?;
            own.clone().step_by(CHUNK).try_for_each(|first| {
                let chunk = &mut buffer[..CHUNK.min(own.end - first) * dtype.size()];
                fill(first, chunk)?;
                // SAFETY: passed on from the caller.
                unsafe { backend.write(&memory.slice((first - own.start) * dtype.size(), chunk.len()), chunk) }
            })
        };
        match init {
            Init::OutOfMemory(_)
            | Init::XavierUniform { .. }
            | Init::XavierNormal { .. }
            | Init::KaimingUniform { .. }
            | Init::KaimingNormal { .. } => unreachable!("recording refuses or replaces it"),
            Init::Zeros => in_chunks(&mut |_, _| Ok(())),
            Init::Constant(value) => in_chunks(&mut |first, chunk| {
                if first == own.start {
                    chunk.chunks_exact_mut(dtype.size()).for_each(|slot| Value::Float(*value).write(dtype, slot));
                }
                Ok(())
            }),
            Init::Orthogonal { gain } => {
                let normal = init.random_fill(port, self.seed()?).expect("it is random");
                let values = orthogonal(port, *gain, &normal, cpu::thread_count())?;
                // SAFETY: passed on from the caller.
                unsafe { backend.write(&memory.slice(0, own_bytes.len()), &values.bytes()[own_bytes]) }
            }
            Init::Uniform { .. } | Init::Normal { .. } | Init::TruncNormal { .. } => {
                let fill = init.random_fill(port, self.seed()?).expect("it is random");
                if stored.share.is_none() {
                    // SAFETY: passed on from the caller.
                    return unsafe { backend.draw(memory, &fill) };
                }
                in_chunks(&mut |first, chunk| {
                    fill.write(first, chunk);
                    Ok(())
                })
            }
            // SAFETY: passed on from the caller, and recording has checked the number of values.
            Init::Values(values) if values.dtype() == dtype => unsafe {
                backend.write(&memory.slice(0, own_bytes.len()), &values.bytes()[own_bytes])
            },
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
                let mut buffer = zeroed_bytes(own.len().min(CHUNK) * size)?;
                let mut queue = self.engine.queue()?;
                queue.retire_through(u64::MAX)?;
                in_chunks(&mut |first, chunk| {
                    let bytes = &mut buffer[..chunk.len() / dtype.size() * size];
                    let from = source.memory.slice((first - source.elements().start) * size, bytes.len());
                    // SAFETY: the queue is empty, and stays so while it is locked.
                    let copied = unsafe { backend.read(&from, bytes) };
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
