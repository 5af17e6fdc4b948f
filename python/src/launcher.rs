//! Feeds one executable with the values of a call. `refrain/_launcher.py` describes the fields.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::executable::Executable;

#[derive(FromPyObject)]
struct Ports {
    executable: Py<Executable>,
    stream: Option<Py<PyAny>>,
    numbers: Vec<usize>,
    inputs: Vec<(Option<usize>, usize)>,
    written_inputs: Vec<usize>,
    with_gaps: Vec<usize>,
    read_later: Vec<usize>,
    outputs: Vec<Py<PyAny>>,
    versions: Vec<usize>,
}

#[pyclass(frozen, module = "refrain._native")]
pub struct Launcher(Ports);

fn address(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

#[pymethods]
impl Launcher {
    #[new]
    fn new(ports: Ports) -> Self {
        Self(ports)
    }

    #[getter]
    fn executable(&self) -> &Py<Executable> {
        &self.0.executable
    }

    fn has_aliases(&self, leaves: &Bound<'_, PyList>) -> PyResult<bool> {
        Ok(self.0.executable.try_borrow(leaves.py())?.aliases(&self.inputs(leaves)?))
    }

    fn launch<'py>(
        &self,
        leaves: &Bound<'py, PyList>,
        undo: Py<PyList>,
    ) -> PyResult<Option<[Vec<Bound<'py, PyAny>>; 2]>> {
        let py = leaves.py();
        let ports = &self.0;
        let leaves = if ports.with_gaps.is_empty() { leaves.clone() } else { leaves.get_slice(0, leaves.len()) };
        for &leaf in &ports.with_gaps {
            leaves.set_item(leaf, leaves.get_item(leaf)?.call_method0("detach")?.call_method0("contiguous")?)?;
        }
        let picked =
            |positions: &[usize]| positions.iter().map(|&leaf| leaves.get_item(leaf)).collect::<PyResult<Vec<_>>>();
        let inputs = self.inputs(&leaves)?;
        let tensors = ports.outputs.iter().map(|make| make.bind(py).call0()).collect::<PyResult<Vec<_>>>()?;
        let written = ports.written_inputs.iter().map(|&number| Ok(inputs[number]));
        let outputs = tensors.iter().map(address).chain(written).collect::<PyResult<Vec<_>>>()?;
        let stream = ports.stream.as_ref().map_or(Ok(0), |get| get.bind(py).call0()?.extract())?;
        let keep = PyTuple::new(py, picked(&ports.read_later)?)?.into_any().unbind();
        let mut executable = ports.executable.try_borrow_mut(py)?;
        let Some(numbers) = executable.launch(py, &picked(&ports.numbers)?, &inputs, &outputs, stream, undo, keep)?
        else {
            return Ok(None);
        };
        for &version in &ports.versions {
            // SAFETY: the guards have shown that the tensors still have these counters, which PyTorch keeps as atomics.
            let counter = unsafe { AtomicU32::from_ptr(version as *mut u32) };
            // Any change will do, so a race may lose a count. Unlike a locked add, this lets the cache misses overlap.
            counter.store(counter.load(Relaxed).wrapping_add(1), Relaxed);
        }
        Ok(Some([tensors, numbers]))
    }
}

impl Launcher {
    fn inputs(&self, leaves: &Bound<'_, PyList>) -> PyResult<Vec<usize>> {
        let of =
            |&(leaf, fixed): &(Option<usize>, usize)| leaf.map_or(Ok(fixed), |leaf| address(&leaves.get_item(leaf)?));
        self.0.inputs.iter().map(of).collect()
    }
}
