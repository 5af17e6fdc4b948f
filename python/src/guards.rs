//! The checks that the Python objects which a recording has read are as they were. They run before every launch, on tens of
//! thousands of values for a large model, so most compare one pointer, and a dict is compared only after a change.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit, ffi};

use crate::dict_watcher;
use crate::words::{self, WordGuards};

/// A key, with the value that it has to have, if any.
type Entry = (Py<PyAny>, Option<Py<PyAny>>);

struct DictGuard {
    dict: Py<PyDict>,
    /// All of its entries in order, if its keys are guarded.
    entries: Option<Vec<Entry>>,
    /// Single keys. Here, one with no value has to be absent.
    items: Vec<Entry>,
}

#[pyclass(module = "refrain._native")]
#[derive(Default)]
pub struct Guards {
    dicts: Vec<DictGuard>,
    /// The number of each of those, by its address.
    dict_numbers: HashMap<usize, usize>,
    /// One more than the position in the watcher's log at which all dicts have last held, or 0.
    dicts_held_at: AtomicU64,
    /// Each list has this many of `list_entries`, in order.
    lists: Vec<(Py<PyList>, usize)>,
    list_entries: Vec<Option<Py<PyAny>>>,
    /// An object, a name, and a value.
    attributes: Vec<[Py<PyAny>; 3]>,
    /// Such guards on closure cells. Each has the address of the cell's pointer, which is quicker to read than the attribute.
    cells: Vec<(usize, [Py<PyAny>; 3])>,
    /// A function, its arguments, and its result.
    calls: Vec<(Py<PyAny>, Py<PyTuple>, Py<PyAny>)>,
    words: WordGuards,
    /// Objects that have some of those words.
    owners: Vec<Py<PyAny>>,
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

fn gives(found: &Bound<'_, PyAny>, expected: &Py<PyAny>) -> bool {
    found.is(expected) || is_equal(found, expected.bind(found.py()))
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
        gives(&found, &expected)
    }

    fn add_dict(&mut self, dict: Bound<'_, PyDict>, keys: Vec<Py<PyAny>>, values: Vec<Py<PyAny>>, any: Py<PyAny>) {
        let entries = keys.into_iter().zip(values).map(|(key, value)| (key, (!value.is(&any)).then_some(value)));
        let guard = self.guard_of(dict);
        // An earlier guard on the whole dict still has to hold.
        let earlier = guard.entries.replace(entries.collect()).into_iter().flatten();
        guard.items.extend(earlier.filter(|(_, value)| value.is_some()));
    }

    fn add_item(&mut self, dict: Bound<'_, PyDict>, key: Py<PyAny>, value: Py<PyAny>, absent: Py<PyAny>) {
        self.guard_of(dict).items.push((key, (!value.is(&absent)).then_some(value)));
    }

    fn add_field(&mut self, owner: Py<PyAny>, offset: usize) {
        // SAFETY: the package passes an offset inside the object, which `owners` keeps alive.
        unsafe { self.words.add(owner.as_ptr().addr() + offset, 1, 0) };
        self.owners.push(owner);
    }

    fn add_list(&mut self, list: Py<PyList>, values: Vec<Py<PyAny>>, any: Py<PyAny>) {
        self.lists.push((list, values.len()));
        self.list_entries.extend(values.into_iter().map(|value| (!value.is(&any)).then_some(value)));
    }

    fn add_attribute(&mut self, object: Py<PyAny>, name: Py<PyAny>, value: Py<PyAny>) {
        self.attributes.push([object, name, value]);
    }

    fn add_cell(&mut self, cell: Py<PyAny>, offset: usize, name: Py<PyAny>, value: Py<PyAny>) {
        self.cells.push((cell.as_ptr().addr() + offset, [cell, name, value]));
    }

    fn add_call(&mut self, function: Py<PyAny>, args: Py<PyTuple>, result: Py<PyAny>) {
        self.calls.push((function, args, result));
    }

    fn add_words(&mut self, address: usize, count: usize, depth: usize) {
        // SAFETY: the package passes words inside an object that it keeps alive, and guards the pointers that lead there.
        unsafe { self.words.add(address, count, depth) };
    }

    fn hold(&self, py: Python<'_>) -> PyResult<bool> {
        if !(self.dicts_hold(py) && self.lists_hold(py)) {
            return Ok(false);
        }
        // SAFETY: the address is inside the cell, which the guard keeps alive.
        let has_other_object = |(address, [.., value]): &&(usize, [Py<PyAny>; 3])| unsafe { words::read(*address) } != value.as_ptr() as u64;
        let attributes =
            self.attributes.iter().chain(self.cells.iter().filter(has_other_object).map(|(_, guard)| guard));
        let attributes = attributes.map(|[object, name, value]| (attribute(py, object, name), value));
        let calls = self.calls.iter().map(|(function, args, result)| (function.bind(py).call1(args.bind(py)), result));
        for (found, expected) in attributes.chain(calls) {
            match found {
                // Ctrl-C may arrive while a guard runs Python code.
                Err(interrupt) if !interrupt.is_instance_of::<PyException>(py) => return Err(interrupt),
                Ok(found) if gives(&found, expected) => {}
                _ => return Ok(false),
            }
        }
        Ok(self.words.hold())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for DictGuard { dict, entries, items } in &self.dicts {
            visit.call(dict)?;
            let mut pairs = entries.iter().flatten().chain(items);
            pairs.try_for_each(|(key, value)| visit.call(key).and_then(|()| visit.call(value)))?;
        }
        self.lists.iter().try_for_each(|(list, _)| visit.call(list))?;
        self.list_entries
            .iter()
            .flatten()
            .chain(self.attributes.iter().flatten())
            .chain(self.cells.iter().flat_map(|(_, guard)| guard))
            .chain(&self.owners)
            .try_for_each(|each| visit.call(each))?;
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

impl DictGuard {
    fn holds(&self, py: Python<'_>) -> bool {
        let dict = self.dict.bind(py);
        let mut position = 0;
        let mut key = null_mut();
        let mut value = null_mut();
        // SAFETY: the thread is attached, and the dict keeps its key and value alive while they are compared.
        let mut is_next = |(own_key, own_value): &Entry| unsafe {
            ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) != 0
                && matches(py, key, own_key)
                && own_value.as_ref().is_none_or(|own| matches(py, value, own))
        };
        let has_item = |(key, expected): &Entry| match (dict.get_item(key), expected) {
            (Ok(Some(found)), Some(expected)) => gives(&found, expected),
            (found, expected) => matches!(found, Ok(None)) && expected.is_none(),
        };
        self.entries.as_ref().is_none_or(|entries| entries.len() == dict.len() && entries.iter().all(&mut is_next))
            && self.items.iter().all(has_item)
    }
}

impl Guards {
    fn guard_of(&mut self, dict: Bound<'_, PyDict>) -> &mut DictGuard {
        *self.dicts_held_at.get_mut() = 0;
        let number = *self.dict_numbers.entry(dict.as_ptr().addr()).or_insert_with(|| {
            dict_watcher::watch(&dict);
            self.dicts.push(DictGuard { dict: dict.unbind(), entries: None, items: Vec::new() });
            self.dicts.len() - 1
        });
        &mut self.dicts[number]
    }

    fn dicts_hold(&self, py: Python<'_>) -> bool {
        let (position, changed) = dict_watcher::changed_since(py, self.dicts_held_at.load(Relaxed).checked_sub(1));
        let hold = match changed {
            Some(changed) => changed
                .iter()
                .filter_map(|dict| self.dict_numbers.get(dict))
                .all(|&number| self.dicts[number].holds(py)),
            None => self.dicts.iter().all(|guard| guard.holds(py)),
        };
        if hold {
            self.dicts_held_at.store(position + 1, Relaxed);
        }
        hold
    }

    fn lists_hold(&self, py: Python<'_>) -> bool {
        let mut entries = self.list_entries.iter();
        self.lists.iter().all(|(list, len)| {
            let list = list.bind(py);
            let mut pairs = list.iter().zip(entries.by_ref().take(*len));
            list.len() == *len && pairs.all(|(found, own)| own.as_ref().is_none_or(|own| gives(&found, own)))
        })
    }
}
