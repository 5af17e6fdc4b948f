//! `DeviceTensor`: a user's own device memory, and the copies to and from it.

use std::fmt;
use std::sync::Arc;

use super::tracked_buffer::{BufferAccess, TrackedBuffer};
use crate::backend::{CopyOp, StreamId};
use crate::base::{DType, Element, Error, HostTensor, IntoShape, Result, Shape, Site, shape, zeroed_bytes};
use crate::formats::tensor_proto;
use crate::runtime::transfer::TransferRequest;
use crate::runtime::{Engine, Pinned, Transfer};

/// What an upload waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum After {
    /// Only earlier uses of its two ends, so it can overlap a running step.
    #[default]
    Uses,
    /// Also every launch so far.
    Launches,
}

/// A tensor in the memory of an engine's device, outside any graph.
///
/// Its copies, [feeds](crate::Step::feed_device) and [outputs](crate::Step::output_to) take effect in the order of the
/// calls, whatever streams they run on. The two ends of a copy have one type and one number of elements; their shapes
/// may differ. Each call returns once its copy is queued.
///
/// ```
/// # use refrain::{After, DType, Device, Engine};
/// let engine = Engine::new(Device::best()?)?;
/// let mut batch = engine.pinned::<f32>([3])?;
/// let mut on_device = engine.zeros(DType::F32, [3])?;
/// batch.as_mut_slice()?.copy_from_slice(&[1.0, 2.0, 3.0]);
/// on_device.upload(&batch, After::Uses)?;
/// assert_eq!(on_device.to_host()?.wait()?.to_vec::<f32>()?, [1.0, 2.0, 3.0]);
/// # Ok::<(), refrain::Error>(())
/// ```
pub struct DeviceTensor {
    pub(in crate::runtime) buffer: Arc<TrackedBuffer>,
    dtype: DType,
    shape: Shape,
    engine: Engine,
}

impl Engine {
    /// A tensor of zeros on the device.
    #[track_caller]
    pub fn zeros(&self, dtype: DType, shape: impl IntoShape) -> Result<DeviceTensor> {
        let tensor = self.uninitialized_tensor(dtype, &shape.into_shape())?;
        let to = &*tensor.buffer;
        let ops = vec![CopyOp::Zero(tensor.buffer.span.clone())];
        self.start_transfer(TransferRequest { stream_id: StreamId::Uploads, after: &[], from: None, to, ops })?;
        Ok(tensor)
    }

    /// A tensor on the device with these values.
    #[track_caller]
    pub fn upload(&self, values: &HostTensor) -> Result<DeviceTensor> {
        let mut tensor = self.uninitialized_tensor(values.dtype(), values.shape())?;
        tensor.upload_host(values, After::Uses)?;
        Ok(tensor)
    }

    #[track_caller]
    fn uninitialized_tensor(&self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        self.ensure_alive()?;
        if !shape::is_legal(shape) {
            return Err(Error::SizeOverflow {
                what: "a device tensor".to_owned(),
                shape: shape.into(),
                at: Site::caller(),
            });
        }
        let buffer =
            TrackedBuffer::new(self.0.allocator.device.alloc_pooled(shape::count(shape) * dtype.size())?).into();
        Ok(DeviceTensor { buffer, dtype, shape: shape.into(), engine: self.clone() })
    }

    /// Fails unless `owner` is this engine. For the error, `what` names the call and `which` its argument.
    #[track_caller]
    pub(in crate::runtime) fn expect_same_engine(&self, what: &str, which: &str, owner: &Self) -> Result<()> {
        if Arc::ptr_eq(&self.0, &owner.0) {
            return self.ensure_alive();
        }
        Err(Error::argument(what, format!("{which} belongs to another engine; only `copy_to` crosses engines")))
    }
}

impl DeviceTensor {
    /// The streams that [`copy_to`](Self::copy_to) chooses among.
    pub const PEER_STREAMS: usize = 4;

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The engine on whose device it lives.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Copies from a pinned buffer of the same engine, on the upload stream.
    #[track_caller]
    pub fn upload<T: Element>(&mut self, from: &Pinned<T>, after: After) -> Result<Transfer> {
        from.expect_engine("upload", "the pinned buffer", &self.engine)?;
        self.expect_compatible("upload", T::DTYPE, from.shape())?;
        self.upload_from(from.buffer(), after)
    }

    /// Like [`upload`](Self::upload), by way of a pinned copy that is made during the call.
    #[track_caller]
    pub fn upload_host(&mut self, from: &HostTensor, after: After) -> Result<Transfer> {
        self.engine.ensure_alive()?;
        self.expect_compatible("upload_host", from.dtype(), from.shape())?;
        self.upload_from(&TrackedBuffer::new(self.engine.0.allocator.pinned.alloc_copy_of(from.bytes())?), after)
    }

    /// Copies to a pinned buffer of the same engine, on the download stream, after every launch so far.
    #[track_caller]
    pub fn download<T: Element>(&self, to: &mut Pinned<T>) -> Result<Transfer> {
        to.expect_engine("download", "the pinned buffer", &self.engine)?;
        self.expect_compatible("download", T::DTYPE, to.shape())?;
        self.engine.start_transfer(TransferRequest::whole(
            StreamId::Downloads,
            &[&self.engine],
            &self.buffer,
            to.buffer_to_write()?,
        ))
    }

    /// Like [`download`](Self::download), to a new tensor in ordinary memory.
    pub fn to_host(&self) -> Result<Transfer<HostTensor>> {
        self.download_and_convert(self.buffer.span.len(), |dtype, shape, content| {
            let mut bytes = zeroed_bytes(content.len())?;
            bytes.copy_from_slice(content);
            Ok(HostTensor::from_bytes(dtype, shape, bytes))
        })
    }

    /// Like [`download`](Self::download), to the bytes that [`HostTensor::to_proto`] would give.
    pub fn to_proto(&self) -> Result<Transfer<Vec<u8>>> {
        self.download_and_convert(self.buffer.span.len(), tensor_proto::encode)
    }

    /// Like [`to_proto`](Self::to_proto), for a tensor that is dead, since the `when` block that would have written it
    /// was not taken. The message has only the type and the shape, and decodes as zeros.
    pub fn to_dead_proto(&self) -> Result<Transfer<Vec<u8>>> {
        self.download_and_convert(0, tensor_proto::encode)
    }

    /// Copies to a tensor of any engine, after every launch so far of both. An empty tensor waits only for its own engine.
    ///
    /// `stream` chooses among this engine's [`PEER_STREAMS`](Self::PEER_STREAMS). Within one engine, the copy takes its
    /// place among the launches instead. Between devices of two kinds it goes through pinned memory, and a GPU cannot
    /// wait for the other kind, so the call may.
    #[track_caller]
    pub fn copy_to(&self, to: &mut Self, stream: usize) -> Result<Transfer> {
        let sender = &self.engine;
        let receiver = &to.engine;
        sender.ensure_alive().and(receiver.ensure_alive())?;
        if stream >= Self::PEER_STREAMS {
            return Err(Error::argument(
                "copy_to",
                format!("there is no stream {stream} among {}", Self::PEER_STREAMS),
            ));
        }
        self.expect_compatible("copy_to", to.dtype, &to.shape)?;
        let stream_id = StreamId::Peer(stream);
        let is_empty = self.buffer.span.len() == 0;
        if Arc::ptr_eq(&sender.0, &receiver.0) {
            sender.start_transfer(TransferRequest::whole(StreamId::Compute, &[], &self.buffer, &to.buffer))
        } else if is_empty {
            sender.start_transfer(TransferRequest::whole(
                stream_id,
                &[sender],
                &self.buffer,
                &TrackedBuffer::new(self.buffer.span.clone()),
            ))
        } else if sender.device().can_copy_directly_to(receiver.device()) {
            let transfer = sender.start_transfer(TransferRequest::whole(
                stream_id,
                &[sender, receiver],
                &self.buffer,
                &to.buffer,
            ))?;
            // The receiver's `sync_all` waits for it too.
            to.buffer
                .dependencies(BufferAccess::Read)
                .into_iter()
                .for_each(|event| receiver.0.transfers.keep_alive_until(event, ()));
            Ok(transfer)
        } else {
            // A GPU can use only its own engine's pinned memory. Other devices can use any.
            let host = if receiver.device().is_cuda() { receiver } else { sender };
            let staging = TrackedBuffer::new(host.0.allocator.pinned.alloc_pooled(self.buffer.span.len())?);
            sender.start_transfer(TransferRequest::whole(stream_id, &[sender], &self.buffer, &staging))?;
            to.upload_from(&staging, After::Launches)
        }
    }

    /// A new tensor with the same values, which is copied in its place among the engine's launches.
    #[track_caller]
    pub fn deep_copy(&self) -> Result<Self> {
        let mut copy = self.engine.uninitialized_tensor(self.dtype, &self.shape)?;
        self.copy_to(&mut copy, 0)?;
        Ok(copy)
    }

    fn upload_from(&mut self, from: &TrackedBuffer, after: After) -> Result<Transfer> {
        let engine = (after == After::Launches).then_some(&self.engine);
        self.engine.start_transfer(TransferRequest::whole(StreamId::Uploads, engine.as_slice(), from, &self.buffer))
    }

    /// Downloads the first `len` bytes to pinned memory, and then calls `convert` on them on a background thread.
    fn download_and_convert<T: Send + 'static>(
        &self,
        len: usize,
        convert: fn(DType, &[usize], &[u8]) -> Result<T>,
    ) -> Result<Transfer<T>> {
        self.engine.ensure_alive()?;
        let staging = self.engine.0.allocator.pinned.alloc_pooled(len)?;
        let dtype = self.dtype;
        let shape = self.shape.clone();
        let ops = vec![CopyOp::Memcpy { from: self.buffer.span.slice(0, len), to: staging.clone() }];
        let from = Some(&*self.buffer);
        let to = &TrackedBuffer::new(staging.clone());
        let request = TransferRequest { stream_id: StreamId::Downloads, after: &[&self.engine], from, to, ops };
        // SAFETY: the copy has filled the staging buffer, which nothing else refers to.
        self.engine.start_transfer_then(request, move || convert(dtype, &shape, unsafe { staging.bytes() }))
    }

    /// Checks that the other end of a copy has this tensor's type and number of elements.
    #[track_caller]
    fn expect_compatible(&self, what: &str, dtype: DType, found: &[usize]) -> Result<()> {
        let what = what.to_owned();
        let advice = None;
        let at = Site::caller();
        if dtype != self.dtype {
            return Err(Error::DTypeMismatch { what, expected: self.dtype.to_string(), found: dtype, advice, at });
        }
        if shape::count(found) != shape::count(&self.shape) {
            let expected = format!("{} elements, as in shape {:?}", shape::count(&self.shape), self.shape);
            return Err(Error::ShapeMismatch { what, expected, found: found.to_vec(), advice, at });
        }
        Ok(())
    }
}

impl fmt::Debug for DeviceTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceTensor({}{:?} on {})", self.dtype, self.shape, self.engine.device())
    }
}
