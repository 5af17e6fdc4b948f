//! Devices of plug-ins: the CPU back end, over a plug-in's memory and copies.
//!
//! A plug-in's stream cannot wait for our kernels. So a thread of ours does the waiting for each track, hands the plug-in
//! its copies, and waits for those.

mod abi;

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use self::abi::Handle;
pub(crate) use self::abi::{Plugin, load_all};
use super::cpu::Cpu;
use super::streams::Stretch;
use super::{Backend, Link, Mark, Memory, Move, Place, Program, Span, Track};
use crate::base::{Error, Result};
use crate::compile::{Plan, Target};

/// A stream of the plug-in with an event, as addresses.
struct Channel {
    plugin: &'static Plugin,
    stream: usize,
    event: usize,
}

impl Drop for Channel {
    fn drop(&mut self) {
        let functions = &self.plugin.functions;
        // SAFETY: this is their only owner, and each use of them was waited for.
        unsafe {
            (functions.event_destroy)(self.event as Handle);
            (functions.stream_destroy)(self.stream as Handle);
        }
    }
}

struct Copier {
    plugin: &'static Plugin,
    ordinal: u32,
    idle: Mutex<Vec<Channel>>,
}

impl Copier {
    fn open(&self) -> Result<Channel> {
        let plugin = self.plugin;
        let mut stream = null_mut();
        let mut event = null_mut();
        // SAFETY: each call writes one handle, and a stream without an event is destroyed at once.
        unsafe {
            plugin.check((plugin.functions.stream_create)(self.ordinal, &mut stream), "stream_create")?;
            let made = plugin.check((plugin.functions.event_create)(self.ordinal, &mut event), "event_create");
            made.inspect_err(|_| (plugin.functions.stream_destroy)(stream))?;
        }
        Ok(Channel { plugin, stream: stream as usize, event: event as usize })
    }

    /// Has a stream of the plug-in make the copies that `list` passes on, and waits for them.
    ///
    /// # Safety
    /// Their ends are valid and do not overlap, and nothing else writes them during the call.
    unsafe fn copy(&self, list: impl FnOnce(&mut dyn FnMut(Stretch) -> Result<()>) -> Result<()>) -> Result<()> {
        let idle = self.idle.lock().pop();
        let channel = idle.map_or_else(|| self.open(), Ok)?;
        let plugin = self.plugin;
        let stream = channel.stream as Handle;
        let event = channel.event as Handle;
        // SAFETY: the channel is ours alone, and the copies are waited for even if one is refused.
        let copied = unsafe {
            let queued = list(&mut |Stretch { from, to, bytes }| {
                let direction = match (from.0, to.0) {
                    _ if bytes == 0 => return Ok(()),
                    (Place::Pinned, Place::Pinned) => unreachable!("every move has an end on the device"),
                    (Place::Pinned, Place::Device) => abi::HOST_TO_DEVICE,
                    (Place::Device, Place::Pinned) => abi::DEVICE_TO_HOST,
                    (Place::Device, Place::Device) => abi::DEVICE_TO_DEVICE,
                };
                plugin.check((plugin.functions.copy)(stream, direction, to.1 as u64, from.1 as u64, bytes), "copy")
            });
            let recorded = plugin.check((plugin.functions.event_record)(event, stream), "event_record");
            queued.and(recorded.and_then(|()| plugin.check((plugin.functions.event_wait)(event), "event_wait")))
        };
        self.idle.lock().push(channel);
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
            copier: Arc::new(Copier { plugin, ordinal: ordinal as u32, idle: Mutex::default() }),
        })
    }
}

impl Backend for PluginDevice {
    fn target(&self) -> Target {
        Target::Cpu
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
            abi::OUT_OF_MEMORY => return Err(Error::OutOfMemory { needed: bytes, available: self.capacity()?[0] }),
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
        let bytes_in = bytes.len();
        // SAFETY: passed on from the caller, and `bytes` outlive the wait.
        unsafe {
            match to.place() {
                Place::Pinned => self.cpu.write(to, bytes),
                place => self.copier.copy(|copy| copy(Stretch { from, to: (place, to.address()), bytes: bytes_in })),
            }
        }
    }

    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        let to = (Place::Pinned, bytes.as_mut_ptr() as usize);
        let room = bytes.len();
        // SAFETY: as in `write`.
        unsafe {
            match from.place() {
                Place::Pinned => self.cpu.read(from, bytes),
                place => self.copier.copy(|copy| copy(Stretch { from: (place, from.address()), to, bytes: room })),
            }
        }
    }

    unsafe fn upload(&self, from: &Span, to: &Span) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.enqueue(Track::Feeds, &[], &[Move::Copy { from: from.clone(), to: to.clone() }]).map(drop) }
    }

    fn finish_uploads(&self) -> Result<()> {
        self.cpu.finish_uploads()
    }

    unsafe fn enqueue(&self, track: Track, after: &[Mark], moves: &[Move]) -> Result<Mark> {
        let copier = self.copier.clone();
        let moves = moves.to_vec();
        self.cpu.streams.run(track, after, move || {
            // SAFETY: passed on from the caller.
            moves.iter().try_for_each(|each| unsafe { copier.copy(|copy| each.split(copy)) })
        })
    }

    fn compile(&self, plan: Arc<Plan>, link: Option<&Link>) -> Result<Arc<dyn Program>> {
        if self.copier.plugin.is_addressable {
            return self.cpu.compile(plan, link);
        }
        let call = format!("building a step for the plug-in {:?}", self.copier.plugin.name);
        Err(Error::Backend {
            call,
            reason: "the host cannot address its memory, so it only holds and copies tensors".to_owned(),
        })
    }
}
