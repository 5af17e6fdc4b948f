//! A recording, and what can be done with one but launch it: dump, save and profile.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use refrain::for_python::{Lowered, add_to_capture, host_tensor, port_addresses};
use refrain::inspect::{Dump, Feeds, Format, Profiler, Stage};
use refrain::{CustomOp, DType, Error, Number};

use crate::capture_error;
use crate::engine::{Engine, LaunchError};

/// One of PyTorch's kernels, as `refrain/_fallback.py` describes it.
#[derive(FromPyObject)]
struct PyTorchKernel {
    name: String,
    /// A type and a number of elements for each.
    inputs: Vec<(String, usize)>,
    outputs: Vec<(String, usize)>,
    /// On the CPU, a function of the addresses of the inputs and outputs.
    run: Py<PyAny>,
    /// On a GPU, a `CUgraph` and the addresses that it uses for them.
    captured: Option<(usize, Vec<u64>)>,
}

#[pyclass(frozen, module = "refrain._native")]
pub struct Program {
    json: String,
    kernels: Vec<CustomOp>,
}

fn dtype_named(name: &str) -> PyResult<DType> {
    let all = [DType::F64, DType::F32, DType::F16, DType::BF16, DType::I64, DType::I32, DType::U8, DType::Bool];
    all.into_iter().find(|dtype| dtype.to_string() == name).ok_or_else(|| PyValueError::new_err(name.to_owned()))
}

fn format_of(extension: &str) -> PyResult<Format> {
    match extension {
        ".txt" => Ok(Format::Text),
        ".dot" => Ok(Format::Dot),
        ".json" => Ok(Format::Json),
        ".html" => Ok(Format::Html),
        _ => Err(PyValueError::new_err(extension.to_owned())),
    }
}

impl PyTorchKernel {
    fn into_op(self) -> PyResult<CustomOp> {
        let run = self.run;
        let mut op = CustomOp::new(self.name, move |inputs, outputs| {
            // The function catches its own exceptions, and reports them by its last output.
            Python::try_attach(|py| drop(run.call1(py, (port_addresses(inputs, outputs),))));
            Ok(())
        });
        let mut sizes = Vec::new();
        for (number, (dtype, count)) in self.inputs.iter().chain(&self.outputs).enumerate() {
            let dtype = dtype_named(dtype)?;
            sizes.push((count * dtype.size()) as u64);
            op = if number < self.inputs.len() { op.input(dtype, [*count]) } else { op.output(dtype, [*count]) };
        }
        let Some((graph, own)) = self.captured else { return Ok(op) };
        let inputs = self.inputs.len();
        let work = move |stream, addresses: &[u64]| {
            let copies_in = Vec::from_iter((0..inputs).map(|each| [addresses[each], own[each], sizes[each]]));
            let copies_out = Vec::from_iter((inputs..own.len()).map(|each| [own[each], addresses[each], sizes[each]]));
            // SAFETY: `run` belongs to the object that owns the graph and its memory, and the op holds `run`.
            Ok(unsafe { add_to_capture(stream, graph as *mut _, [&copies_in, &copies_out]) }?)
        };
        // SAFETY: the work only queues copies and PyTorch's graph, which touches its own memory alone.
        Ok(unsafe { op.stream_work(work) })
    }
}

impl Program {
    pub fn lower(&self, values: &[&[u8]]) -> refrain::Result<Lowered> {
        Lowered::new(&self.json, &self.kernels, values)
    }
}

#[pymethods]
impl Program {
    #[new]
    fn new(json: String, kernels: Vec<PyTorchKernel>) -> PyResult<Self> {
        Ok(Self { json, kernels: kernels.into_iter().map(PyTorchKernel::into_op).collect::<PyResult<_>>()? })
    }

    fn dump(&self, py: Python<'_>, engine: &Engine, extension: &str, title: &str) -> PyResult<String> {
        let dump = Dump::new(Stage::Plan).format(format_of(extension)?).device(engine.inner.device()).title(title);
        let dump = dump.memory_budget(engine.inner.memory_budget()).of_borrowed_variables();
        let render = |lowered: Lowered| dump.ranks(lowered.ranks()).render(lowered.graph());
        py.detach(|| self.lower(&[]).and_then(render)).map_err(capture_error)
    }

    fn skips_branches(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.lower(&[]).map(|lowered| lowered.skips_branches())).map_err(capture_error)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.lower(&[])?.graph().save(path)).map_err(capture_error)
    }

    #[allow(clippy::too_many_arguments)]
    fn profile(
        &self,
        py: Python<'_>,
        engine: &Engine,
        extension: &str,
        title: &str,
        variables: Vec<PyBackedBytes>,
        inputs: Vec<PyBackedBytes>,
        scalars: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<String> {
        let format = format_of(extension)?;
        let number = |x: &Bound<'_, PyAny>| {
            x.extract::<i64>().map(Number::from).or_else(|_| x.extract::<f64>().map(Number::from))
        };
        let scalars = scalars.iter().map(number).collect::<PyResult<Vec<_>>>()?;
        let profile = || {
            let lowered = self.lower(&Vec::from_iter(variables.iter().map(|bytes| &**bytes)))?;
            let graph = lowered.graph();
            let mut feeds = Feeds::new(graph)?;
            graph
                .inputs()
                .iter()
                .zip(&inputs)
                .try_for_each(|(port, bytes)| feeds.feed(port.name(), &host_tensor(port, bytes)))?;
            graph.scalars().iter().zip(scalars).try_for_each(|(port, value)| feeds.set(port.name(), value))?;
            // An engine of its own trains on copies of the variables.
            let own = refrain::Engine::new(engine.inner.device().clone())?;
            Ok(Profiler::new().title(title).run(&own, graph, &feeds)?.render(format))
        };
        py.detach(profile).map_err(|error| match error {
            Error::Discarded { .. }
            | Error::IndexOutOfRange { .. }
            | Error::CapacityExceeded { .. }
            | Error::NotFinite { .. }
            | Error::DivisionByZero { .. }
            | Error::RequirementFailed { .. } => LaunchError::new_err(error.to_string()),
            _ => capture_error(error),
        })
    }
}
