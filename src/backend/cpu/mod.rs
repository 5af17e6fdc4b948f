//! The CPU back end. It runs the same plans as a GPU, and as asynchronously: a worker thread takes
//! launches from a queue, and spreads each kernel over a team of threads.

mod attention;
mod cache;
mod chain;
mod conv;
mod functions;
mod fused;
mod math;
mod patches;
mod product;
mod program;
mod scratch;
mod team;
mod timer;
mod uploads;
mod whole;
mod worker;

use std::alloc::Layout;
use std::sync::Arc;

use self::program::CpuProgram;
use self::uploads::Uploads;
use self::worker::Worker;
use super::{Backend, Memory, Place, Program, Span};
use crate::base::{Error, Result};
use crate::compile::{Plan, Target};

pub(crate) struct Cpu {
    worker: Arc<Worker>,
    uploads: Uploads,
}

impl Cpu {
    pub fn new() -> Result<Self> {
        let worker = Arc::new(Worker::start()?);
        Ok(Self { uploads: Uploads::new(worker.clone()), worker })
    }
}

impl Backend for Cpu {
    fn target(&self) -> Target {
        Target::Cpu
    }

    fn allocate(&self, _: Place, bytes: usize) -> Result<Memory> {
        const ALIGNMENT: usize = 256;
        /// Linux grants more than it has, and kills the process later. Large requests ask first.
        const ASKED_ABOVE: usize = 64 << 20;
        let exhausted = || Error::OutOfMemory { needed: bytes, available: available_memory().unwrap_or(0) };
        if bytes > ASKED_ABOVE && available_memory().is_some_and(|available| available < bytes) {
            return Err(exhausted());
        }
        // With a small alignment the system hands out zero pages lazily, so we align by hand.
        let layout = Layout::array::<u8>(bytes.saturating_add(ALIGNMENT)).map_err(|_| exhausted())?;
        // SAFETY: the layout is not empty.
        let start = unsafe { std::alloc::alloc_zeroed(layout) } as usize;
        if start == 0 {
            return Err(exhausted());
        }
        cache::ask_for_huge_pages(start..start + layout.size());
        // SAFETY: `Memory` calls this once, with the pointer and layout of the allocation above.
        let free = move || unsafe { std::alloc::dealloc(start as *mut u8, layout) };
        Ok(Memory::new(start.next_multiple_of(ALIGNMENT), bytes, free))
    }

    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()> {
        // SAFETY: device memory is host memory here, and the caller promises that it is idle.
        unsafe { to.store(0, bytes) };
        Ok(())
    }

    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        bytes.copy_from_slice(unsafe { from.bytes() });
        Ok(())
    }

    unsafe fn upload(&self, from: &Span, to: &Span) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.uploads.start(from, to) }
    }

    fn finish_uploads(&self) -> Result<()> {
        self.uploads.finish()
    }

    fn compile(&self, plan: Arc<Plan>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(CpuProgram::new(plan, self.worker.clone())))
    }
}

/// The bytes that the system could still give, where it says so.
fn available_memory() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(kibibytes.trim().strip_suffix("kB")?.trim().parse::<usize>().ok()? << 10)
}
