//! The interpreter's registers, which each hold one value of a tile, and the elementwise loops over them.
//!
//! A value is stored in its register, or borrowed from a buffer, or it is a *splat*: one chunk of equal elements that
//! stands for every chunk. Each value is padded to a whole number of chunks, so a loop has no remainder. The padding is
//! computed from real elements, since stale bytes might be subnormal floats, which are slow.

use std::marker::PhantomData;

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::super::cache::LINE;
use super::super::simd::fill;
use crate::base::DType;

/// The elements that a loop takes at once.
pub(super) const CHUNK: usize = 32;
/// The bytes in front of each register that hold a splat's chunk. They also spread the registers over the cache's sets.
const SPLAT_BYTES: usize = CHUNK * size_of::<u64>();
/// With AVX2, a compiled loop may read and write this many booleans beyond a value's end.
const BOOL_OVERRUN: usize = 7;

/// Where each register is in a thread's scratch memory.
#[derive(Default)]
pub(super) struct RegisterLayout {
    /// The offset and size of each register, not counting its splat slot.
    registers: Vec<[usize; 2]>,
    pub bytes: usize,
}

impl RegisterLayout {
    /// Returns the number of a new register.
    pub fn add(&mut self, dtype: DType, len: usize) -> usize {
        let len = if dtype == DType::Bool { len + BOOL_OVERRUN } else { len };
        let size = (len.next_multiple_of(CHUNK) * dtype.size()).next_multiple_of(LINE);
        self.registers.push([self.bytes + SPLAT_BYTES, size]);
        self.bytes += SPLAT_BYTES + size;
        self.registers.len() - 1
    }
}

/// Where a value is.
#[derive(Clone, Copy)]
struct ValueLocation {
    start: *const u8,
    /// 0 for a splat.
    bytes: usize,
}

/// The memory of a task's registers.
pub(super) struct RegisterFile<'a> {
    layout: &'a RegisterLayout,
    memory: &'a mut [u8],
    locations: SmallVec<[ValueLocation; 64]>,
}

impl<'a> RegisterFile<'a> {
    /// `memory` starts at a cache line.
    pub fn new(layout: &'a RegisterLayout, memory: &'a mut [u8]) -> Self {
        Self { layout, memory: &mut memory[..layout.bytes], locations: SmallVec::new() }
    }

    pub fn registers(&mut self) -> Registers<'_> {
        let start = self.memory.as_mut_ptr();
        self.locations = smallvec![ValueLocation { start, bytes: 0 }; self.layout.registers.len()];
        Registers { layout: &self.layout.registers, start, locations: &mut self.locations }
    }
}

pub(super) struct Registers<'a> {
    layout: &'a [[usize; 2]],
    start: *mut u8,
    locations: &'a mut [ValueLocation],
}

/// Reads the chunks of an operand.
pub(super) struct ChunkReader<T> {
    start: *const u8,
    /// The bytes from one chunk to the next, which is 0 for a splat.
    stride: usize,
    element: PhantomData<T>,
}

impl<T: Pod> ChunkReader<T> {
    #[inline(always)]
    pub fn start(&self) -> *const T {
        self.start.cast()
    }

    #[inline(always)]
    pub fn is_splat(&self) -> bool {
        self.stride == 0
    }

    /// # Safety
    /// The chunk is within the length that the reader was made for.
    #[inline(always)]
    unsafe fn chunk(&self, index: usize) -> [T; CHUNK] {
        // SAFETY: `Registers::reader` checked that length.
        unsafe { self.start.add(index * self.stride).cast::<[T; CHUNK]>().read_unaligned() }
    }
}

macro_rules! maps {
    ($($name:ident($($operand:ident: $type:ident),*);)*) => {$(
        /// Sets `len` elements of `to`, which may be an operand too.
        #[inline(always)]
        pub fn $name<$($type: Pod,)* R: Pod>(
            &mut self,
            to: usize,
            [$($operand),*]: [usize; [$(stringify!($operand)),*].len()],
            len: usize,
            op: impl Fn($($type),*) -> R,
        ) {
            $(let $operand = self.reader::<$type>($operand, len);)*
            let (start, chunks) = self.destination::<R>(to, len, $($operand.stride == 0)&&*);
            for index in 0..chunks {
                // SAFETY: `reader` and `destination` checked the length, and a chunk is read before it is written.
                unsafe {
                    $(let $operand = $operand.chunk(index);)*
                    let mut results = [R::zeroed(); CHUNK];
                    for i in 0..CHUNK {
                        results[i] = op($($operand[i]),*);
                    }
                    start.add(index).write(results);
                }
            }
        }
    )*};
}

impl Registers<'_> {
    #[inline(always)]
    pub fn reader<T: Pod>(&self, register: usize, len: usize) -> ChunkReader<T> {
        let ValueLocation { start, bytes } = self.locations[register];
        assert!(bytes == 0 || len.next_multiple_of(CHUNK) * size_of::<T>() <= bytes, "a value has its length");
        ChunkReader { start, stride: if bytes == 0 { 0 } else { size_of::<[T; CHUNK]>() }, element: PhantomData }
    }

    /// Points a register at its own memory or its splat slot, and returns the address and number of chunks to write.
    #[inline(always)]
    pub fn destination<T: Pod>(&mut self, register: usize, len: usize, is_splat: bool) -> (*mut [T; CHUNK], usize) {
        const { assert!(size_of::<[T; CHUNK]>() <= SPLAT_BYTES) };
        let [offset, size] = self.layout[register];
        let offset = if is_splat { offset - SPLAT_BYTES } else { offset };
        let chunks = if is_splat { 1 } else { len.div_ceil(CHUNK) };
        let bytes = if is_splat { 0 } else { chunks * size_of::<[T; CHUNK]>() };
        assert!(bytes <= size, "a value fits its register");
        let start = self.start.wrapping_add(offset);
        self.locations[register] = ValueLocation { start, bytes };
        (start.cast(), chunks)
    }

    maps! {
        map(a: A);
        zip(a: A, b: B);
        zip3(a: A, b: B, c: C);
    }

    /// Like [`zip`](Self::zip) for a slow scalar op. It does not compute the padding.
    #[inline(never)]
    pub fn zip_scalar<T: Pod>(&mut self, to: usize, operands: [usize; 2], len: usize, op: impl Fn(T, T) -> T) {
        let [a, b] = operands.map(|operand| self.reader::<T>(operand, len));
        let is_splat = a.stride == 0 && b.stride == 0;
        let (start, chunks) = self.destination::<T>(to, len, is_splat);
        let len = if is_splat { 1 } else { len };
        for index in 0..chunks {
            // SAFETY: as in `zip`.
            unsafe {
                let a = a.chunk(index);
                let b = b.chunk(index);
                let mut results = [op(a[0], b[0]); CHUNK];
                for i in 1..CHUNK.min(len - index * CHUNK) {
                    results[i] = op(a[i], b[i]);
                }
                start.add(index).write(results);
            }
        }
    }

    /// Sets every element to `value`.
    #[inline(always)]
    pub fn splat<T: Pod>(&mut self, to: usize, value: T) {
        // SAFETY: a splat slot holds one chunk.
        unsafe { self.destination(to, 0, true).0.write([value; CHUNK]) }
    }

    /// Points a register at `len` elements of a buffer, which are a whole number of chunks.
    ///
    /// # Safety
    /// The elements stay readable, and nothing writes them, for as long as the value is used.
    #[inline(always)]
    pub unsafe fn borrow<T: Pod>(&mut self, to: usize, start: *const T, len: usize) {
        self.locations[to] = ValueLocation { start: start.cast(), bytes: len * size_of::<T>() };
    }

    /// The value of every element, if the register holds a splat.
    #[inline(always)]
    pub fn splat_value<T: Pod>(&self, register: usize) -> Option<T> {
        (self.locations[register].bytes == 0).then(|| self.element(register, 0))
    }

    #[inline(always)]
    pub fn element<T: Pod>(&self, register: usize, index: usize) -> T {
        let ChunkReader { start, stride, .. } = self.reader::<T>(register, index + 1);
        // SAFETY: `reader` checked the length.
        unsafe { start.cast::<T>().add(if stride == 0 { 0 } else { index }).read() }
    }

    /// Writes a splat out to at least `len` separate elements, as [`elements`](Self::elements) needs.
    #[inline(always)]
    pub fn materialize<T: Pod>(&mut self, register: usize, len: usize) {
        if let Some(value) = self.splat_value::<T>(register) {
            // A value that outlives the tile has to serve a longer tile as well.
            let len = len.max(self.layout[register][1] / size_of::<T>());
            self.write(register, len, |_, elements| fill(elements, value));
        }
    }

    #[inline(always)]
    pub fn elements<T: Pod>(&self, register: usize, len: usize) -> &[T] {
        let ValueLocation { start, bytes } = self.locations[register];
        assert!(len * size_of::<T>() <= bytes, "a value has its length");
        // SAFETY: the location holds these elements, and `write` hides the only register that changes while `self` is shared.
        unsafe { std::slice::from_raw_parts(start.cast(), len) }
    }

    /// Completes a value whose `len` elements were written at its [`destination`](Self::destination).
    #[inline(always)]
    pub fn pad<T: Pod>(&mut self, register: usize, len: usize) {
        self.write::<T>(register, len, |_, _| {})
    }

    /// Lets `set` write `len` elements of `to`, from other registers or from what `to` held.
    #[inline(always)]
    pub fn write<T: Pod>(&mut self, to: usize, len: usize, set: impl FnOnce(&Self, &mut [T])) {
        let (start, chunks) = self.destination::<T>(to, len, false);
        let splat_slot = ValueLocation { start: self.locations[to].start.wrapping_sub(SPLAT_BYTES), bytes: 0 };
        let location = std::mem::replace(&mut self.locations[to], splat_slot);
        // SAFETY: `destination` checked the length, and no location points into the register meanwhile.
        let (elements, padding) =
            unsafe { std::slice::from_raw_parts_mut(start, chunks) }.as_flattened_mut().split_at_mut(len);
        set(self, elements);
        if !padding.is_empty() {
            fill(padding, elements[0]);
        }
        self.locations[to] = location;
    }
}

/// Runs `$body` with `$type` as the Rust type that registers use for `$dtype`, which is one of the listed wide types, or any.
macro_rules! typed {
    ($($name:ident)|+: $dtype:expr, |$type:ident| $body:expr) => {
        match $dtype {
            $(DType::$name => {
                type $type = typed!(@$name);
                $body
            })*
            #[allow(unreachable_patterns, reason = "it repeats the listed types")]
            DType::F32 | DType::F64 | DType::I64 | DType::Bool => unreachable!("a kernel is well typed"),
            DType::BF16 | DType::F16 | DType::I32 | DType::U8 => unreachable!("a register holds a wide type"),
        }
    };
    ($dtype:expr, |$type:ident| $body:expr) => { typed!(F32 | F64 | I64 | Bool: $dtype, |$type| $body) };
    (@F32) => { f32 };
    (@F64) => { f64 };
    (@I64) => { i64 };
    (@Bool) => { u8 };
}

pub(super) use typed;
