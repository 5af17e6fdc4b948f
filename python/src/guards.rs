//! The checks that the Python objects which a recording has read are as they were. They run before every launch, on tens of
//! thousands of values for a large model, so most compare one pointer.

use std::ptr::null_mut;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi};

/// A key or an index, with the value that it has to have, if any.
type Entry = (Py<PyAny>, Option<Py<PyAny>>);

#[pyclass(module = "refrain._native")]
#[derive(Default)]
pub struct Guards {
    empty_dicts: Vec<Py<PyDict>>,
    /// Each dict and list has this many of `entries`, in order.
    dicts: Vec<(Py<PyDict>, usize)>,
    lists: Vec<(Py<PyList>, usize)>,
    dict_entries: Vec<Entry>,
    list_entries: Vec<Option<Py<PyAny>>>,
    /// An object, a name, and a value.
    attributes: Vec<[Py<PyAny>; 3]>,
    /// The same, with the address of a value that the guard must not refer to.
    unowned_attributes: Vec<([Py<PyAny>; 2], usize)>,
    /// A function, its arguments, and its result.
    calls: Vec<(Py<PyAny>, Py<PyTuple>, Py<PyAny>)>,
    /// Each address has this many of `words`, in order.
    spans: Vec<(usize, usize)>,
    words: Vec<u64>,
}

/// Whether a recording that has read `expected` holds for `found`, which is another object.
fn is_equal(found: &Bound<'_, PyAny>, expected: &Bound<'_, PyAny>) -> bool {
    if !found.get_type().is(expected.get_type()) {
        return false;
    }
    if let (Ok(found), Ok(expected)) = (found.cast::<PyTuple>(), expected.cast::<PyTuple>()) {
        return found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| a.is(&b) || is_equal(&a, &b));
    }
    if let (Ok(found), Ok(expected)) = (found.cast::<PyFloat>(), expected.cast::<PyFloat>()) {
        return found.value().to_bits() == expected.value().to_bits();
    }
    let is_value = found.is_instance_of::<PyInt>() || found.is_instance_of::<PyString>();
    (is_value || found.get_type().fully_qualified_name().is_ok_and(|name| name == "torch.device"))
        && found.eq(expected).unwrap_or(false)
}

/// # Safety
/// `found` is a live object.
unsafe fn matches(py: Python<'_>, found: *mut ffi::PyObject, expected: &Py<PyAny>) -> bool {
    // SAFETY: passed on from the caller.
    found == expected.as_ptr() || is_equal(&unsafe { Bound::from_borrowed_ptr(py, found) }, expected.bind(py))
}

fn gives(result: PyResult<Bound<'_, PyAny>>, expected: &Py<PyAny>) -> bool {
    result.is_ok_and(|found| found.is(expected) || is_equal(&found, expected.bind(found.py())))
}

fn attribute<'py>(py: Python<'py>, object: &Py<PyAny>, name: &Py<PyAny>) -> PyResult<Bound<'py, PyAny>> {
    object.bind(py).getattr(name.bind(py).cast::<PyString>()?)
}

#[pymethods]
impl Guards {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    #[staticmethod]
    fn same(found: Bound<'_, PyAny>, expected: Py<PyAny>) -> bool {
        gives(Ok(found), &expected)
    }

    fn add_dict(&mut self, dict: Py<PyDict>, keys: Vec<Py<PyAny>>, values: Vec<Py<PyAny>>, any: Py<PyAny>) {
        if keys.is_empty() {
            return self.empty_dicts.push(dict);
        }
        self.dicts.push((dict, keys.len()));
        self.dict_entries
            .extend(keys.into_iter().zip(values).map(|(key, value)| (key, (!value.is(&any)).then_some(value))));
    }

    fn add_list(&mut self, list: Py<PyList>, values: Vec<Py<PyAny>>, any: Py<PyAny>) {
        self.lists.push((list, values.len()));
        self.list_entries.extend(values.into_iter().map(|value| (!value.is(&any)).then_some(value)));
    }

    fn add_attribute(&mut self, object: Py<PyAny>, name: Py<PyAny>, value: Py<PyAny>) {
        self.attributes.push([object, name, value]);
    }

    fn add_unowned_attribute(&mut self, object: Py<PyAny>, name: Py<PyAny>, value_id: usize) {
        self.unowned_attributes.push(([object, name], value_id));
    }

    fn add_call(&mut self, function: Py<PyAny>, args: Py<PyTuple>, result: Py<PyAny>) {
        self.calls.push((function, args, result));
    }

    fn add_words(&mut self, address: usize, count: usize) {
        self.spans.push((address, count));
        // SAFETY: the package passes words inside an object that it keeps alive.
        self.words.extend(unsafe { std::slice::from_raw_parts(address as *const u64, count) });
    }

    fn hold(&self, py: Python<'_>) -> bool {
        self.empty_dicts.iter().all(|dict| dict.bind(py).is_empty())
            && self.dicts_hold(py)
            && self.lists_hold(py)
            && self.attributes.iter().all(|[object, name, value]| gives(attribute(py, object, name), value))
            && self.unowned_attributes.iter().all(|([object, name], id)| {
                attribute(py, object, name).is_ok_and(|found| found.as_ptr() as usize == *id)
            })
            && self.calls.iter().all(|(function, args, result)| gives(function.bind(py).call1(args.bind(py)), result))
            && self.words_hold()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.empty_dicts.iter().chain(self.dicts.iter().map(|(dict, _)| dict)).try_for_each(|dict| visit.call(dict))?;
        self.lists.iter().try_for_each(|(list, _)| visit.call(list))?;
        self.dict_entries.iter().try_for_each(|(key, value)| visit.call(key).and_then(|()| visit.call(value)))?;
        self.list_entries
            .iter()
            .flatten()
            .chain(self.attributes.iter().flatten())
            .try_for_each(|each| visit.call(each))?;
        self.unowned_attributes.iter().flat_map(|(pair, _)| pair).try_for_each(|each| visit.call(each))?;
        self.calls.iter().try_for_each(|(function, args, result)| {
            visit.call(function)?;
            visit.call(args)?;
            visit.call(result)
        })
    }

    fn __clear__(&mut self) {
        *self = Self::default();
    }
}

impl Guards {
    fn dicts_hold(&self, py: Python<'_>) -> bool {
        let mut entries = self.dict_entries.iter();
        self.dicts.iter().all(|(dict, len)| {
            let mut position = 0;
            let mut key = null_mut();
            let mut value = null_mut();
            dict.bind(py).len() == *len
                // SAFETY: the thread is attached, and the dict keeps its key and value alive while they are compared.
                && entries.by_ref().take(*len).all(|(own_key, own_value)| unsafe {
                    ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) != 0
                        && matches(py, key, own_key)
                        && own_value.as_ref().is_none_or(|own| matches(py, value, own))
                })
        })
    }

    fn lists_hold(&self, py: Python<'_>) -> bool {
        let mut entries = self.list_entries.iter();
        self.lists.iter().all(|(list, len)| {
            let list = list.bind(py);
            let mut pairs = list.iter().zip(entries.by_ref().take(*len));
            list.len() == *len && pairs.all(|(found, own)| own.as_ref().is_none_or(|own| gives(Ok(found), own)))
        })
    }

    fn words_hold(&self) -> bool {
        let mut words = &self.words[..];
        self.spans.iter().all(|&(address, count)| {
            // SAFETY: as in `add_words`.
            words.split_off(..count) == Some(unsafe { std::slice::from_raw_parts(address as *const u64, count) })
        })
    }
}
