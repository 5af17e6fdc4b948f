//! Runs a plan's launches one by one.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::fused::{Argument, Latch, Tasks};
use super::mailbox::{self, Mailbox};
use super::timer::{CpuTimer, Stopwatch};
use super::worker::{Job, Worker};
use super::{attention, chain, conv, custom, product, whole};
use crate::backend::nvtx::stage;
use crate::backend::timing::Log;
use crate::backend::{Bindings, Executable, OutputCopy, Program, Span, Timer, Times};
use crate::base::{DType, Error, Result};
use crate::compile::{Arg, Plan, STATUS_BYTES, Work};

/// Calls `$function` with the float type of `$dtype`, on the addresses of as many arguments as it takes.
macro_rules! floating {
    ($dtype:expr, $module:ident::$function:ident($($arg:expr),*), $address:expr) => {
        match $dtype {
            DType::F32 => $module::$function::<f32>($($arg,)* std::array::from_fn($address)),
            DType::F64 => $module::$function::<f64>($($arg,)* std::array::from_fn($address)),
            other => unreachable!("the compiler widens {other}"),
        }
    };
}

pub(super) struct CpuProgram {
    plan: Arc<Plan>,
    /// For each launch, the tasks of its kernels.
    tasks: Vec<Tasks>,
    worker: Arc<Worker>,
    mailbox: Option<Arc<Mailbox>>,
    log: Arc<Log<Times>>,
}

impl CpuProgram {
    pub fn new(plan: Arc<Plan>, worker: Arc<Worker>, mailbox: Option<Arc<Mailbox>>) -> Self {
        let _stage = stage!("generate");
        let mut known = HashMap::new();
        let tasks = plan.launches.iter().map(|launch| match &launch.work {
            Work::Kernels { members, .. } => Tasks::new(members, &mut known, worker.team.size()),
            _ => Tasks::default(),
        });
        Self { tasks: tasks.collect(), plan, worker, mailbox, log: Arc::new(Log::closed()) }
    }

    /// # Safety
    /// `args` are the launch's own, and nothing else touches their bytes or the latch meanwhile.
    unsafe fn run(&self, number: usize, args: &[Argument], latch: usize) -> Result<()> {
        let team = &*self.worker.team;
        let address = |arg: usize| args[arg].value as usize;
        // SAFETY: the plan gives each kind of work the arguments that `Work` lists, with the sizes
        // that it needs, and what a launch writes overlaps nothing else that it reads.
        unsafe {
            let report =
                || std::ptr::copy_nonoverlapping(latch as *const u8, address(args.len() - 1) as *mut u8, STATUS_BYTES);
            match &self.plan.launches[number].work {
                Work::Upload => {
                    std::ptr::copy_nonoverlapping(address(0) as *const u8, address(1) as *mut u8, args[0].bytes)
                }
                Work::Report => report(),
                Work::Matmul(product) => floating!(product.dtype, product::matmul(team, product), address),
                Work::Attention(attend) => floating!(attend.dtype, attention::attend(team, attend), address),
                Work::Conv(conv) => floating!(conv.dtype, conv::conv(team, conv), address),
                Work::SumParts { dtype, parts, count } => floating!(dtype, conv::sum_parts(*parts, *count), address),
                // The scatter that follows needs none of it here.
                Work::ScatterChunks(_) => {}
                Work::Cumsum { dtype, lanes } => whole::cumsum(*dtype, *lanes, [0, 1].map(address)),
                Work::Sort(pass) => whole::sort(team, *pass, [0, 1].map(address)),
                Work::ScatterAdd(scatter) => whole::scatter_add(scatter, [0, 1, 2].map(address)),
                // A user's code is spared the values that a check has refused.
                Work::Custom(_) | Work::Put(_) if *(latch as *const u64) != 0 => {}
                Work::Custom(op) => custom::run(op, address)?,
                Work::Put(put) => whole::put(*put, [0, 1, 2].map(address)),
                Work::Collective(exchange) => self.mailbox.as_ref().expect("it has a link").run(exchange, args),
                Work::Declare => {
                    let number = args[1].value as i64;
                    *(address(0) as *mut _) = [i64::from(*(latch as *const u64) != 0), number, -number];
                }
                Work::Concur => {
                    let is_abandoned = AtomicU8::from_ptr(address(1) as *mut u8).load(Ordering::SeqCst) != 0;
                    if let Some(dissent) = mailbox::dissent(*(address(0) as *const _), is_abandoned) {
                        let own = if dissent.overrules_checks() { 0 } else { *(latch as *const u64) };
                        *(latch as *mut u64) = own.max(!dissent.key());
                    }
                }
                Work::Chains(chains) => chain::run(team, chains, args, &Mutex::new(&mut *(latch as *mut [u64; 2]))),
                Work::Kernels { commits, reports, .. } => {
                    reports.then(report);
                    let latch: &Latch = &Mutex::new(&mut *(latch as *mut [u64; 2]));
                    if !(*commits && latch.lock()[0] != 0) {
                        self.tasks[number].run(team, args, latch);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Program for CpuProgram {
    fn bind(self: Arc<Self>, bindings: Bindings, order: Option<&[usize]>) -> Result<Box<dyn Executable>> {
        let _stage = stage!("instantiate");
        let order = order.map_or_else(|| (0..self.plan.launches.len()).collect(), <[usize]>::to_vec);
        let calls = order.into_iter().map(|number| {
            let launch = &self.plan.launches[number];
            let args = bindings.resolve(launch).into_iter().zip(&launch.args).map(|(value, arg)| match arg {
                Arg::Memory(region) => Argument { value, bytes: region.bytes.len() },
                Arg::Number(_) => Argument { value, bytes: 0 },
            });
            (number, args.collect(), bindings.guard(launch))
        });
        let calls: Vec<(usize, Vec<Argument>, Vec<u64>)> = calls.collect();
        let worker = self.worker.clone();
        let log = self.log.clone();
        #[cfg(test)]
        let copy_sources = (calls.iter().filter(|(number, ..)| self.plan.launches[*number].work == Work::Upload))
            .map(|(_, args, _)| args[0].value as usize..args[0].value as usize + args[0].bytes)
            .collect();
        let latch = bindings.latch.address();
        let job = Arc::new(move || {
            let mut stopwatch = self.log.is_open().then(|| Stopwatch::new(self.plan.launches.len()));
            for (number, args, guard) in &calls {
                // SAFETY: the executable owns the memory and waits for the job, the worker runs one launch at a time, and the
                // caller of `launch` keeps the host away.
                unsafe {
                    if guard.iter().all(|&condition| *(condition as *const u8) != 0) {
                        let run = || self.run(*number, args, latch);
                        match &mut stopwatch {
                            Some(stopwatch) => stopwatch.time(*number, run)?,
                            None => run()?,
                        }
                    }
                }
            }
            if let Some(stopwatch) = stopwatch {
                self.log.add(|| stopwatch.times);
            }
            Ok(())
        });
        Ok(Box::new(CpuExecutable {
            job,
            worker,
            log,
            ticket: AtomicU64::new(0),
            bindings,
            #[cfg(test)]
            copy_sources,
        }))
    }

    unsafe fn recast(&self, from: &Span, to: &Span, dtype: DType) -> Result<()> {
        let count = to.len() / dtype.size();
        let addresses = [from, to].map(Span::address);
        // SAFETY: the worker runs one job at a time, and the launch that follows keeps the memory and the host in place.
        let recast = move || unsafe {
            whole::recast(dtype, count, addresses);
            Ok(())
        };
        self.worker.submit(Arc::new(recast)).map(drop)
    }
}

struct CpuExecutable {
    job: Job,
    worker: Arc<Worker>,
    log: Arc<Log<Times>>,
    ticket: AtomicU64,
    bindings: Bindings,
    #[cfg(test)]
    copy_sources: Vec<std::ops::Range<usize>>,
}

impl Executable for CpuExecutable {
    unsafe fn launch(&self, _: bool, output_copies: &[OutputCopy]) -> Result<()> {
        self.ticket.store(self.worker.submit(self.job.clone())?, Ordering::Release);
        if !output_copies.is_empty() {
            let output_copies = output_copies.to_vec();
            let latch = self.bindings.latch.address();
            // SAFETY: the launch before has written the outputs and the latch, and the caller keeps the host away.
            let copy_outputs = move || unsafe {
                for OutputCopy { from, to, taken } in output_copies.iter().filter(|_| *(latch as *const u64) == 0) {
                    if taken.as_ref().is_none_or(|taken| taken.bytes()[0] != 0) {
                        to.store(0, from.bytes());
                    }
                }
                Ok(())
            };
            self.ticket.store(self.worker.submit(Arc::new(copy_outputs))?, Ordering::Release);
        }
        Ok(())
    }

    fn is_finished(&self) -> Result<bool> {
        self.worker.has_finished(self.ticket.load(Ordering::Acquire))
    }

    fn wait(&self) -> Result<()> {
        self.worker.wait(self.ticket.load(Ordering::Acquire))
    }

    fn start_timer(&self, _: usize) -> Result<Box<dyn Timer>> {
        Ok(Box::new(CpuTimer::start(self.log.clone())))
    }

    fn driver_dot(&self) -> Result<String> {
        let reason = "the step runs on the CPU, so it has no CUDA graph".to_owned();
        Err(Error::argument("driver_dot", reason))
    }

    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>> {
        self.copy_sources.clone()
    }
}

impl Drop for CpuExecutable {
    fn drop(&mut self) {
        // An error means that the worker is gone, and then nothing is running.
        _ = self.wait();
    }
}
