//! `flatten` of `refrain/_trees.py` for the usual arguments: floats, tensors and tuples of those.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PyTuple};

/// A `TensorImpl` holds this many sizes and strides itself.
const INLINE_AXES: usize = 5;
/// The cache starts again when it has this many keys.
const MOST_KEYS: usize = 1024;
/// Deeper tuples are left to Python, which has a limit of its own.
const MOST_DEPTH: usize = 4;

/// A tensor's rank, its element type with its device, its dispatch keys, its sizes and its strides.
type Layout = [u64; 2 * INLINE_AXES + 3];

/// Positions in words: of the pointer to the `TensorImpl` in a Python tensor, and of the others in that.
#[derive(FromPyObject)]
struct Positions {
    implementation: usize,
    autograd_meta: usize,
    rank: usize,
    element_type: usize,
    dispatch_keys: usize,
}

#[pyclass(frozen, module = "refrain._native")]
pub struct Flattener {
    flatten: Py<PyAny>,
    tensor_type: Py<PyAny>,
    positions: Positions,
    /// What `flatten` has given for each layout. Asking PyTorch for its parts takes five times as long.
    keys: parking_lot::Mutex<HashMap<Layout, Py<PyAny>>>,
}

#[pymethods]
impl Flattener {
    #[new]
    fn new(flatten: Py<PyAny>, tensor_type: Py<PyAny>, positions: Positions) -> Self {
        Self { flatten, tensor_type, positions, keys: Default::default() }
    }

    fn arguments<'py>(&self, args: &Bound<'py, PyTuple>, leaves: &Bound<'py, PyList>) -> PyResult<Bound<'py, PyAny>> {
        self.tuple(args, leaves, 0)
    }

    fn read<'py>(
        &self,
        getters: &Bound<'py, PyList>,
        keys: &Bound<'py, PyList>,
        leaves: &Bound<'py, PyList>,
        _undo: &Bound<'py, PyAny>,
    ) -> PyResult<bool> {
        for (get, expected) in getters.iter().zip(keys) {
            let key = self.key(&get.call0()?, leaves, 1)?;
            if !key.is(&expected) && !key.eq(expected)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Flattener {
    fn tuple<'py>(
        &self,
        tuple: &Bound<'py, PyTuple>,
        leaves: &Bound<'py, PyList>,
        depth: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let keys = tuple.iter().map(|item| self.key(&item, leaves, depth + 1)).collect::<PyResult<Vec<_>>>()?;
        Ok(PyTuple::new(tuple.py(), keys)?.into_any())
    }

    fn key<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        leaves: &Bound<'py, PyList>,
        depth: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = value.py();
        let is_usual =
            |item: Bound<'_, PyAny>| item.is_exact_instance_of::<PyFloat>() || item.get_type().is(&self.tensor_type);
        let in_python = || self.flatten.bind(py).call1((value, leaves, depth));
        if value.is_exact_instance_of::<PyFloat>() {
            return leaves.append(value).map(|()| value.get_type().into_any());
        }
        if let Ok(tuple) = value.cast_exact::<PyTuple>()
            && depth < MOST_DEPTH
            && tuple.iter().next().is_some_and(is_usual)
        {
            return self.tuple(tuple, leaves, depth);
        }
        let Some(layout) = self.layout(value) else { return in_python() };
        let known = self.keys.lock().get(&layout).map(|key| key.bind(py).clone());
        if let Some(key) = known {
            return leaves.append(value).map(|()| key);
        }
        let key = in_python()?;
        // Only a tensor that a call copies in has a key that depends on nothing else.
        if key.is_exact_instance_of::<PyTuple>() {
            let mut keys = self.keys.lock();
            let _dropped = (keys.len() == MOST_KEYS).then(|| std::mem::take(&mut *keys));
            keys.insert(layout, key.clone().unbind());
            drop(keys);
        }
        Ok(key)
    }

    /// The layout of a plain tensor of which autograd knows nothing.
    fn layout(&self, value: &Bound<'_, PyAny>) -> Option<Layout> {
        let Positions { implementation, autograd_meta, rank, element_type, dispatch_keys } = self.positions;
        if !value.get_type().is(&self.tensor_type) {
            return None;
        }
        // SAFETY: the package has found these positions on a tensor, and `value` keeps its `TensorImpl` alive.
        let words = unsafe {
            std::slice::from_raw_parts(*value.as_ptr().cast::<*const u64>().add(implementation), dispatch_keys + 1)
        };
        let axes = Some(words[rank] as usize).filter(|&axes| axes <= INLINE_AXES && words[autograd_meta] == 0)?;
        // The type and the device take five bytes. Flags and padding follow.
        let mut layout = [0; 2 * INLINE_AXES + 3];
        layout[..3].copy_from_slice(&[words[rank], words[element_type] & 0xff_ffff_ffff, words[dispatch_keys]]);
        for part in [0, INLINE_AXES] {
            layout[3 + part..][..axes].copy_from_slice(&words[rank + 1 + part..][..axes]);
        }
        Some(layout)
    }
}
