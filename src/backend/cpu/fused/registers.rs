//! The values of a tile, and the loops over them.
//!
//! A value lies in its register, or where it was in memory, or it is one chunk that stands for all. Each is a whole
//! number of chunks, so a loop has no remainder. The spare elements follow from real ones, since stale bytes might be
//! subnormal, and slow.

use std::marker::PhantomData;

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use super::super::cache::LINE;
use super::super::scratch::Scratch;
use crate::base::DType;

/// The elements that a loop takes at once.
pub(super) const CHUNK: usize = 32;
/// The bytes in front of a register for a chunk that stands for all. They also spread registers over the cache's sets.
const HEAD: usize = CHUNK * size_of::<u64>();

/// Where each register is among a thread's scratch memory.
#[derive(Default)]
pub(super) struct Layout {
    /// The offset and size of each register, behind its head.
    registers: Vec<[usize; 2]>,
    bytes: usize,
}

impl Layout {
    /// Returns the number of a new register.
    pub fn add(&mut self, dtype: DType, len: usize) -> usize {
        let size = (len.next_multiple_of(CHUNK) * dtype.size()).next_multiple_of(LINE);
        self.registers.push([self.bytes + HEAD, size]);
        self.bytes += HEAD + size;
        self.registers.len() - 1
    }
}

/// Where a value is.
#[derive(Clone, Copy)]
struct Place {
    start: *const u8,
    /// 0 if it is a head.
    bytes: usize,
}

/// What a task's registers are kept in.
pub(super) struct Storage<'a> {
    layout: &'a Layout,
    memory: Scratch<u8>,
    places: SmallVec<[Place; 64]>,
}

impl<'a> Storage<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, memory: Scratch::new(layout.bytes), places: SmallVec::new() }
    }

    pub fn registers(&mut self) -> Registers<'_> {
        let start = self.memory.as_mut_ptr();
        self.places = smallvec![Place { start, bytes: 0 }; self.layout.registers.len()];
        Registers { layout: &self.layout.registers, start, places: &mut self.places }
    }
}

pub(super) struct Registers<'a> {
    layout: &'a [[usize; 2]],
    start: *mut u8,
    places: &'a mut [Place],
}

/// The chunks of an operand.
pub(super) struct Source<T> {
    start: *const u8,
    step: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Source<T> {
    #[inline(always)]
    pub fn start(&self) -> *const T {
        self.start.cast()
    }

    /// Whether it is one chunk that stands for all.
    #[inline(always)]
    pub fn is_repeated(&self) -> bool {
        self.step == 0
    }

    /// # Safety
    /// The chunk is within the length that this was made for.
    #[inline(always)]
    unsafe fn chunk(&self, number: usize) -> [T; CHUNK] {
        // SAFETY: `Registers::source` checked that length.
        unsafe { self.start.add(number * self.step).cast::<[T; CHUNK]>().read_unaligned() }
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
            $(let $operand = self.source::<$type>($operand, len);)*
            let (start, chunks) = self.target::<R>(to, len, $($operand.step == 0)&&*);
            for number in 0..chunks {
                // SAFETY: `source` and `target` checked the length, and a chunk is read before it is written.
                unsafe {
                    $(let $operand = $operand.chunk(number);)*
                    let mut results = [R::zeroed(); CHUNK];
                    for i in 0..CHUNK {
                        results[i] = op($($operand[i]),*);
                    }
                    start.add(number).write(results);
                }
            }
        }
    )*};
}

impl Registers<'_> {
    #[inline(always)]
    pub fn source<T: Pod>(&self, register: usize, len: usize) -> Source<T> {
        let Place { start, bytes } = self.places[register];
        assert!(bytes == 0 || len.next_multiple_of(CHUNK) * size_of::<T>() <= bytes, "a value has its length");
        Source { start, step: if bytes == 0 { 0 } else { size_of::<[T; CHUNK]>() }, element: PhantomData }
    }

    /// Moves a value into its register or its head, and returns the chunks to write.
    #[inline(always)]
    pub fn target<T: Pod>(&mut self, register: usize, len: usize, is_repeated: bool) -> (*mut [T; CHUNK], usize) {
        const { assert!(size_of::<[T; CHUNK]>() <= HEAD) };
        let [offset, size] = self.layout[register];
        let chunks = len.div_ceil(CHUNK);
        let (offset, bytes, chunks) =
            if is_repeated { (offset - HEAD, 0, 1) } else { (offset, chunks * size_of::<[T; CHUNK]>(), chunks) };
        assert!(bytes <= size, "a value fits its register");
        let start = self.start.wrapping_add(offset);
        self.places[register] = Place { start, bytes };
        (start.cast(), chunks)
    }

    maps! {
        map(a: A);
        zip(a: A, b: B);
        zip3(a: A, b: B, c: C);
    }

    /// Like [`zip`](Self::zip) for an op that takes so long that spare elements would count.
    #[inline(never)]
    pub fn zip_sparingly<T: Pod>(&mut self, to: usize, operands: [usize; 2], len: usize, op: impl Fn(T, T) -> T) {
        let [a, b] = operands.map(|operand| self.source::<T>(operand, len));
        let is_repeated = a.step == 0 && b.step == 0;
        let (start, chunks) = self.target::<T>(to, len, is_repeated);
        let len = if is_repeated { 1 } else { len };
        for number in 0..chunks {
            // SAFETY: as in `zip`.
            unsafe {
                let a = a.chunk(number);
                let b = b.chunk(number);
                let mut results = [op(a[0], b[0]); CHUNK];
                for i in 1..CHUNK.min(len - number * CHUNK) {
                    results[i] = op(a[i], b[i]);
                }
                start.add(number).write(results);
            }
        }
    }

    /// Sets every element.
    #[inline(always)]
    pub fn repeat<T: Pod>(&mut self, to: usize, value: T) {
        // SAFETY: a head holds one chunk.
        unsafe { self.target(to, 0, true).0.write([value; CHUNK]) }
    }

    /// Makes a value of whole chunks that are somewhere else.
    ///
    /// # Safety
    /// They stay readable, and nothing writes them, for as long as the value is used.
    #[inline(always)]
    pub unsafe fn borrow<T: Pod>(&mut self, to: usize, start: *const T, len: usize) {
        self.places[to] = Place { start: start.cast(), bytes: len * size_of::<T>() };
    }

    /// The value of all elements, if it is known that they have one.
    #[inline(always)]
    pub fn repeated<T: Pod>(&self, register: usize) -> Option<T> {
        (self.places[register].bytes == 0).then(|| self.element(register, 0))
    }

    #[inline(always)]
    pub fn element<T: Pod>(&self, register: usize, number: usize) -> T {
        let Source { start, step, .. } = self.source::<T>(register, number + 1);
        // SAFETY: `source` checked the length.
        unsafe { start.cast::<T>().add(if step == 0 { 0 } else { number }).read() }
    }

    /// Gives each of the first `len` elements of a value its own place, as [`elements`](Self::elements) needs.
    #[inline(always)]
    pub fn expand<T: Pod>(&mut self, register: usize, len: usize) {
        if let Some(value) = self.repeated::<T>(register) {
            // A value that outlives the tile has to serve a longer one as well.
            let len = len.max(self.layout[register][1] / size_of::<T>());
            self.write(register, len, |_, elements| elements.fill(value));
        }
    }

    #[inline(always)]
    pub fn elements<T: Pod>(&self, register: usize, len: usize) -> &[T] {
        let Place { start, bytes } = self.places[register];
        assert!(len * size_of::<T>() <= bytes, "a value has its length");
        // SAFETY: the place holds these elements, and `write` hides the only register that changes under a borrow.
        unsafe { std::slice::from_raw_parts(start.cast(), len) }
    }

    /// Lets `fill` set `len` elements of `to`, from other registers or from what `to` held.
    #[inline(always)]
    pub fn write<T: Pod>(&mut self, to: usize, len: usize, fill: impl FnOnce(&Self, &mut [T])) {
        let (start, chunks) = self.target::<T>(to, len, false);
        let head = Place { start: self.places[to].start.wrapping_sub(HEAD), bytes: 0 };
        let place = std::mem::replace(&mut self.places[to], head);
        // SAFETY: `target` checked the length, and no place points into the register meanwhile.
        let (elements, spare) =
            unsafe { std::slice::from_raw_parts_mut(start, chunks) }.as_flattened_mut().split_at_mut(len);
        fill(self, elements);
        if !spare.is_empty() {
            spare.fill(elements[0]);
        }
        self.places[to] = place;
    }
}

/// Runs `$body` with `$type` as the type in which registers hold `$dtype`, among the listed ones or all.
macro_rules! typed {
    ($($name:ident)|+: $dtype:expr, |$type:ident| $body:expr) => {
        match $dtype {
            $(DType::$name => {
                type $type = typed!(@$name);
                $body
            })*
            _ => unreachable!("a kernel is well typed"),
        }
    };
    ($dtype:expr, |$type:ident| $body:expr) => { typed!(F32 | F64 | I64 | Bool: $dtype, |$type| $body) };
    (@F32) => { f32 };
    (@F64) => { f64 };
    (@I64) => { i64 };
    (@Bool) => { u8 };
}

pub(super) use typed;
