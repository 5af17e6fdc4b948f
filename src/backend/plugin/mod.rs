//! Devices of plug-ins: the CPU back end, over a plug-in's memory and copies.
//!
//! A plug-in's stream cannot wait for our kernels. So for each [`StreamId`], a thread of ours waits for the
//! dependencies, hands the copies to the plug-in, and waits for them to finish.

mod abi;

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use self::abi::PluginHandle;
pub(crate) use self::abi::{Plugin, load_all};
use super::cpu::Cpu;
use super::streams::RawCopy;
use super::{Backend, CopyOp, EventRef, Memory, Place, Program, Span, StreamId, Transport};
use crate::base::{Error, RandomFill, Result};
use crate::compile::{Machine, Plan};

/// One of the plug-in's streams, and an event to wait for it. The handles are kept as integers, which are `Send`.
struct PluginStream {
    plugin: &'static Plugin,
    stream: usize,
    event: usize,
}

impl Drop for PluginStream {
    fn drop(&mut self) {
        let functions = &self.plugin.functions;
        // SAFETY: this is the handles' only owner, and all work on them was waited for.
        unsafe {
            (functions.event_destroy)(self.event as PluginHandle);
            (functions.stream_destroy)(self.stream as PluginHandle);
        }
    }
}

/// Runs blocking copies on a pool of the plug-in's streams.
struct Copier {
    plugin: &'static Plugin,
    ordinal: u32,
    idle_streams: Mutex<Vec<PluginStream>>,
}

impl Copier {
    fn create_stream(&self) -> Result<PluginStream> {
        let plugin = self.plugin;
        let mut stream = null_mut();
        let mut event = null_mut();
        // SAFETY: each call writes one handle, and a stream without an event is destroyed at once.
        unsafe {
            plugin.check((plugin.functions.stream_create)(self.ordinal, &mut stream), "stream_create")?;
            let created = plugin.check((plugin.functions.event_create)(self.ordinal, &mut event), "event_create");
            created.inspect_err(|_| (plugin.functions.stream_destroy)(stream))?;
        }
        Ok(PluginStream { plugin, stream: stream as usize, event: event as usize })
    }

    /// Queues each copy that `for_each_copy` yields on one of the plug-in's streams, and waits for them all.
    ///
    /// # Safety
    /// The sources and destinations are valid and do not overlap, and nothing else writes them during the call.
    unsafe fn copy(
        &self,
        for_each_copy: impl FnOnce(&mut dyn FnMut(RawCopy) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let idle = self.idle_streams.lock().pop();
        let plugin_stream = idle.map_or_else(|| self.create_stream(), Ok)?;
        let plugin = self.plugin;
        let stream = plugin_stream.stream as PluginHandle;
        let event = plugin_stream.event as PluginHandle;
        // SAFETY: no other thread has this stream, and the queued copies are waited for even if one is refused.
        let copied = unsafe {
            let queued = for_each_copy(&mut |RawCopy { from, to, bytes }| {
                let direction = match (from.0, to.0) {
                    _ if bytes == 0 => return Ok(()),
                    (Place::Pinned, Place::Pinned) => unreachable!("every copy has an end on the device"),
                    (Place::Pinned, Place::Device) => abi::HOST_TO_DEVICE,
                    (Place::Device, Place::Pinned) => abi::DEVICE_TO_HOST,
                    (Place::Device, Place::Device) => abi::DEVICE_TO_DEVICE,
                };
                plugin.check((plugin.functions.copy)(stream, direction, to.1 as u64, from.1 as u64, bytes), "copy")
            });
            let recorded = plugin.check((plugin.functions.event_record)(event, stream), "event_record");
            queued.and(recorded.and_then(|()| plugin.check((plugin.functions.event_wait)(event), "event_wait")))
        };
        self.idle_streams.lock().push(plugin_stream);
        copied
    }
}

pub(crate) struct PluginDevice {
    cpu: Cpu,
    copier: Arc<Copier>,
}

impl PluginDevice {
    /// `ordinal` is below the plug-in's number of devices.
    pub fn new(plugin: &'static Plugin, ordinal: usize) -> Result<Self> {
        Ok(Self {
            cpu: Cpu::new()?,
            copier: Arc::new(Copier { plugin, ordinal: ordinal as u32, idle_streams: Mutex::default() }),
        })
    }
}

impl Backend for PluginDevice {
    fn machine(&self) -> Machine {
        Machine::Cpu
    }

    fn capacity(&self) -> Result<[usize; 2]> {
        let Copier { plugin, ordinal, .. } = &*self.copier;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: it writes two integers.
        plugin.check(unsafe { (plugin.functions.capacity)(*ordinal, &mut free, &mut total) }, "capacity")?;
        Ok([free, total])
    }

    fn allocate(&self, place: Place, bytes: usize) -> Result<Memory> {
        if place == Place::Pinned {
            return self.cpu.allocate(place, bytes);
        }
        let &Copier { plugin, ordinal, .. } = &*self.copier;
        let mut address = 0;
        // SAFETY: it writes one integer.
        match unsafe { (plugin.functions.allocate)(ordinal, bytes, &mut address) } {
            abi::OUT_OF_MEMORY => return Err(Error::out_of_memory(bytes, self.capacity()?[0])),
            status => plugin.check(status, "allocate")?,
        }
        // SAFETY: `Memory` calls this once, when nothing uses the bytes any more.
        let release = move || unsafe { (plugin.functions.release)(ordinal, address, bytes) };
        let memory = Memory::new(place, address as usize, bytes, release);
        if !address.is_multiple_of(256) || (plugin.is_addressable && address == 0) {
            let call = format!("`allocate` of the plug-in {:?}", plugin.name);
            return Err(Error::Backend {
                call,
                reason: format!("it gave {address:#x}, which is null or no multiple of 256"),
            });
        }
        Ok(memory)
    }

    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()> {
        let from = (Place::Pinned, bytes.as_ptr() as usize);
        let len = bytes.len();
        // SAFETY: passed on from the caller, and `bytes` outlive the wait.
        unsafe {
            match to.place() {
                Place::Pinned => self.cpu.write(to, bytes),
                place => self.copier.copy(|copy| copy(RawCopy { from, to: (place, to.address()), bytes: len })),
            }
        }
    }

    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        let to = (Place::Pinned, bytes.as_mut_ptr() as usize);
        let len = bytes.len();
        // SAFETY: as in `write`.
        unsafe {
            match from.place() {
                Place::Pinned => self.cpu.read(from, bytes),
                place => self.copier.copy(|copy| copy(RawCopy { from: (place, from.address()), to, bytes: len })),
            }
        }
    }

    unsafe fn draw(&self, to: &Span, fill: &RandomFill) -> Result<()> {
        // SAFETY: passed on from the caller, and the host can address the memory of a plug-in that compiles.
        unsafe { self.cpu.draw(to, fill) }
    }

    unsafe fn upload_feed(&self, from: &Span, to: &Span) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.enqueue(StreamId::Feeds, &[], &[CopyOp::Memcpy { from: from.clone(), to: to.clone() }]).map(drop)
        }
    }

    fn wait_for_feeds(&self) -> Result<()> {
        self.cpu.wait_for_feeds()
    }

    unsafe fn enqueue(&self, stream_id: StreamId, after: &[EventRef], ops: &[CopyOp]) -> Result<EventRef> {
        let copier = self.copier.clone();
        let ops = ops.to_vec();
        self.cpu.streams.run(stream_id, after, move || {
            // SAFETY: passed on from the caller.
            ops.iter().try_for_each(|op| unsafe { copier.copy(|copy| op.for_each_raw_copy(copy)) })
        })
    }

    fn compile(&self, plan: Arc<Plan>, transport: Option<&Transport>) -> Result<Arc<dyn Program>> {
        if self.copier.plugin.is_addressable {
            return self.cpu.compile(plan, transport);
        }
        let call = format!("building a step for the plug-in {:?}", self.copier.plugin.name);
        Err(Error::Backend {
            call,
            reason: "the host cannot address its memory, so it only holds and copies tensors".to_owned(),
        })
    }
}
