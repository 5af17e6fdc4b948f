//! A step on memory that PyTorch owns. Its variables are the user's tensors, and it launches on the user's stream.

use std::ffi::c_void;
use std::ptr::copy_nonoverlapping;

use super::ring::Frame;
use crate::aten::{BufferKind, HostProgram, Lowered, OTHER_BRANCH, ResultSource, ResultUse};
use crate::backend::cpu::prefetch;
use crate::backend::{OutputCopy, Place, Span, latch};
use crate::base::{DType, Error, Number, Result, Value};
use crate::runtime::{Engine, Run, Step};

/// A [`Lowered`] recording, ready to be launched. Dropping it waits for its launches.
#[derive(Debug)]
pub struct BorrowedStep {
    step: Step,
    inputs: Vec<BufferKind>,
    host: HostProgram,
    results: Vec<(ResultSource, ResultUse)>,
    /// For each scalar, the address of the host tensor that holds it, or 0 if the caller passes it.
    scalar_addresses: Vec<usize>,
    scalars: Vec<Value>,
    waits: bool,
    /// Whether it waits only for its checks, whose outcome a GPU reports before it updates any variable.
    polls: bool,
}

/// A Python number.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum HostNumber {
    Float(f64),
    Int(i64),
}

/// The values that a launch has overwritten in host tensors. If it fails, they have to be put back.
#[derive(Debug, Default)]
pub struct Overwritten(Vec<(usize, DType, Value)>);

/// # Safety
/// There is an element of this type at `address`, which nothing else touches while the slice lives.
unsafe fn element<'a>(address: usize, dtype: DType) -> &'a mut [u8] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts_mut(address as *mut u8, dtype.size()) }
}

impl Overwritten {
    /// Puts the old values back.
    ///
    /// # Safety
    /// The host tensors of the step are still alive.
    pub unsafe fn restore(self) {
        // SAFETY: passed on from the caller.
        self.0.into_iter().for_each(|(address, dtype, value)| value.write(dtype, unsafe { element(address, dtype) }));
    }

    /// Whether there is nothing to put back.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl BorrowedStep {
    /// Compiles `lowered` for variables at these addresses.
    ///
    /// # Safety
    /// Each of `variables` is memory of the engine's device and of that variable's size, at a multiple of 16 on a GPU, and
    /// no two overlap. Each of `scalars` is 0, or a host element of that scalar's type. All of it outlives the step.
    pub unsafe fn new(engine: &Engine, lowered: &Lowered, variables: &[usize], scalars: Vec<usize>) -> Result<Self> {
        // Random numbers follow PyTorch's generators, which the user seeds for each rank.
        let trace = lowered.graph().trace()?.for_rank(0, lowered.ranks)?;
        super::capture::cross_compile(&trace)?;
        let mut plan = engine.plan_within_budget(&trace, crate::compile::budgeted, true)?;
        plan.set_step_number(lowered.signature);
        let sizes = plan.trace.variables.iter().map(|variable| variable.port.bytes());
        // SAFETY: passed on from the caller.
        let spans =
            variables.iter().zip(sizes).map(|(&address, len)| unsafe { Span::borrowed(Place::Device, address, len) });
        let spans = spans.collect();
        let is_for_host = |&(source, destination): &(ResultSource, ResultUse)| {
            matches!(source, ResultSource::Output(_)) && !matches!(destination, ResultUse::New | ResultUse::InPlace)
        };
        let needs_results = !engine.device().is_cuda() || lowered.results.iter().any(is_for_host);
        Ok(Self {
            polls: lowered.has_branches && !needs_results && !plan.trace.checks.is_empty(),
            step: engine.build_on(plan, None, Some(spans))?,
            inputs: lowered.inputs.clone(),
            host: lowered.host.clone(),
            results: lowered.results.clone(),
            scalars: Vec::with_capacity(scalars.len()),
            scalar_addresses: scalars,
            waits: needs_results || lowered.has_branches,
        })
    }

    /// Whether a call has to wait for its launch: for a branch, for a result on the host, or because it runs there.
    pub fn waits(&self) -> bool {
        self.waits
    }

    /// Whether the call need not wait any longer for the last launch, since that has passed all checks.
    pub fn has_passed(&self) -> bool {
        // SAFETY: the status starts the frame's pinned memory, and the device writes this word at once.
        self.polls && unsafe { (self.last_frame().bindings.host.address() as *const u64).read_volatile() } == 0
    }

    fn last_frame(&self) -> &Frame {
        let frames = &self.step.ring.frames;
        &frames[(self.step.next_frame + frames.len() - 1) % frames.len()]
    }

    /// The launch that has to end before the next one can be queued, unless it is known to have. This asks no driver.
    pub fn blocking_launch(&self) -> Option<u64> {
        let launch = self.step.last_launches[self.step.next_frame];
        self.step.engine.queue().ok()?.find(launch).map(|_| launch)
    }

    /// Takes the scalars of the next launch, and says whether the recording holds for them. `numbers` are those that no
    /// host tensor holds.
    pub fn accepts(&mut self, numbers: &[HostNumber]) -> bool {
        let mut numbers = numbers.iter().map(|number| match *number {
            HostNumber::Float(x) => Value::Float(x),
            HostNumber::Int(x) => Value::Int(x),
        });
        // An optimizer's step counts lie all over the heap. This way, their cache misses overlap.
        self.scalar_addresses.iter().for_each(|&address| prefetch(address as *const u8));
        self.scalars.clear();
        for (port, &address) in self.step.ring.plan.trace.scalars.iter().zip(&self.scalar_addresses) {
            self.scalars.push(match address {
                0 => numbers.next().unwrap_or(Value::Int(0)).cast(port.dtype),
                // SAFETY: the caller of `new` has vouched for it.
                _ => Value::read(port.dtype, unsafe { element(address, port.dtype) }),
            });
        }
        self.host.run(&self.scalars)
    }

    /// Queues a launch on `stream`, with the scalars that [`accepts`](Self::accepts) took last. It also updates the host
    /// tensors whose new values need nothing from the device.
    ///
    /// # Safety
    /// `inputs` has the address of each input, and `outputs` that of each result that is a tensor. Device memory may be
    /// used in the order of `stream`, a live `CUstream` on a GPU. A host input is left alone during the call, and a
    /// non-blocking one until the launch has ended.
    pub unsafe fn launch(
        &mut self,
        inputs: &[usize],
        outputs: &[usize],
        stream: *mut c_void,
    ) -> Result<(Run, Overwritten)> {
        let step = &mut self.step;
        let ring = step.ring.clone();
        let engine = step.engine.clone();
        let backend = engine.backend();
        drop(engine.queue_after(step.last_launches[step.next_frame])?);
        let _batch = backend.batch_calls()?;
        // SAFETY: passed on from the caller.
        unsafe { backend.use_stream(stream)? };
        self.scalars.iter().enumerate().for_each(|(number, &value)| step.set_number(number, Number(value)));
        let mut reads_host_memory = false;
        for (number, (&kind, &address)) in self.inputs.iter().zip(inputs).enumerate() {
            // SAFETY: the frame's last launch is retired, and the caller has vouched for the input.
            let is_uploading = unsafe { step.feed_address(number, address, kind == BufferKind::Input)? };
            reads_host_memory |= is_uploading && kind == BufferKind::HostInput;
        }
        let bindings = &ring.frames[step.next_frame].bindings;
        if self.polls {
            // SAFETY: the frame's last launch is retired.
            unsafe { bindings.host.store(0, &latch::UNREPORTED.to_ne_bytes()) };
        }
        let tensors = self.results.iter().filter(|(_, to)| !matches!(to, ResultUse::Number | ResultUse::Scalar(_)));
        let copies = tensors.zip(outputs).filter_map(|(&(source, destination), &address)| {
            let ResultSource::Output(number) = source else { return None };
            let from = bindings.io_span(ring.plan.frame.outputs[number], ring.plan.trace.outputs[number].0.bytes());
            // SAFETY: the caller has vouched for the output.
            let to = unsafe { Span::borrowed(Place::Device, address, from.len()) };
            let copy = OutputCopy { from, to, taken: None, marks_failure: destination == ResultUse::New };
            (destination != ResultUse::Host).then_some((number, copy))
        });
        let borrowed: Vec<_> = copies.collect();
        let mut replay = || step.replay_with(borrowed.clone());
        // The failure that discarded an earlier launch of this step has been raised already.
        let run =
            replay().or_else(|error| if matches!(error, Error::Discarded { .. }) { replay() } else { Err(error) });
        if reads_host_memory || run.is_err() {
            backend.wait_for_feeds()?;
        }
        let run = run?;
        let mut overwritten = Overwritten::default();
        for &(source, destination) in &self.results {
            if let (ResultSource::Host(result), ResultUse::Scalar(scalar)) = (source, destination) {
                let dtype = ring.plan.trace.scalars[scalar].dtype;
                let address = self.scalar_addresses[scalar];
                overwritten.0.push((address, dtype, self.scalars[scalar]));
                // SAFETY: the caller of `new` has vouched for it.
                self.host.result(result).write(dtype, unsafe { element(address, dtype) });
            }
        }
        Ok((run, overwritten))
    }

    /// Delivers the results of the last launch that go to the host, and returns those that are numbers. If the step
    /// [waits](Self::waits), so does this.
    ///
    /// # Safety
    /// `outputs` is as it was for the launch.
    pub unsafe fn finish(&self, run: &Run, outputs: &[usize]) -> Result<Vec<HostNumber>> {
        let bytes = if self.waits && !self.has_passed() { run.results()? } else { &[] };
        let mut outputs = outputs.iter();
        let mut numbers = Vec::new();
        for &(source, destination) in &self.results {
            let address = match destination {
                ResultUse::New | ResultUse::InPlace => outputs.next().and(None),
                ResultUse::Host => outputs.next().copied(),
                ResultUse::Scalar(scalar) => Some(self.scalar_addresses[scalar]),
                ResultUse::Number => {
                    let value = match source {
                        ResultSource::Host(result) => self.host.result(result),
                        ResultSource::Output(number) => {
                            Value::read(self.step.ring.plan.trace.outputs[number].0.dtype, &bytes[number])
                        }
                    };
                    numbers.push(if let Value::Int(x) = value {
                        HostNumber::Int(x)
                    } else {
                        HostNumber::Float(value.float())
                    });
                    None
                }
            };
            if let (Some(address), ResultSource::Output(number)) = (address, source) {
                // SAFETY: the caller has vouched for the tensor, which has the size of this result.
                unsafe { copy_nonoverlapping(bytes[number].as_ptr(), address as *mut u8, bytes[number].len()) };
            }
        }
        Ok(numbers)
    }

    /// On the CPU, stops the last launch unless it has begun to commit. A launch that has been stopped changes nothing.
    pub fn cancel(&self) -> bool {
        self.last_frame().executable.cancel()
    }

    /// Whether `error` only says that a launch would have taken another branch than the recorded one.
    pub fn is_other_branch(error: &Error) -> bool {
        matches!(error, Error::RequirementFailed { message, .. } if message == OTHER_BRANCH)
    }

    /// The first launch of `engine` that is not known to have succeeded, and whether it has failed. It does not wait.
    pub fn first_unsettled(engine: &Engine) -> Result<(u64, bool)> {
        let mut queue = engine.queue()?;
        queue.retire_finished()?;
        Ok(queue.first_unsettled())
    }
}

impl Drop for BorrowedStep {
    fn drop(&mut self) {
        // It fails only on a lost device, or in a forked process. Nothing runs there.
        _ = self.step.engine.queue_after(self.step.last_launches.iter().copied().max().unwrap_or(0));
    }
}
