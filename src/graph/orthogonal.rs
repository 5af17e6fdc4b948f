//! Random orthogonal matrices, which the host computes for every device.
//!
//! The `Q` of a normal matrix's QR factorisation is a product of Householder reflections, each made from a vector that is
//! itself normal and independent of the others (Stewart, 1980). So those vectors are drawn, and nothing is factorised.
//! Each column of `Q` is computed alone and in a fixed order, so threads and the width of SIMD change no bit.

use parking_lot::Mutex;

use super::Port;
use crate::base::{HostTensor, RandomFill, Result, Value, memory, zeroed_bytes};

/// The columns that pass through the reflections together, one in each SIMD lane.
const LANES: usize = 16;
/// The fewest multiply-adds that are worth another thread.
const MIN_THREAD_WORK: usize = 1 << 22;

/// The reflection `I - u uᵀ` of the last rows, and the sign that makes the diagonal of `R` positive.
#[derive(Default)]
struct Reflection {
    u: Vec<f64>,
    sign: f64,
}

/// The values of `port`, flat. As a matrix with a row for each index of its first axis, it has orthonormal rows or
/// columns, whichever are fewer, times `gain`. `normal` draws standard normal values in `f64`.
pub(crate) fn orthogonal(port: &Port, gain: f64, normal: &RandomFill, threads: usize) -> Result<HostTensor> {
    let rows = port.shape[0];
    let columns = port.count() / rows.max(1);
    let long = rows.max(columns);
    let short = rows.min(columns);
    let threads = threads.min(port.count().saturating_mul(short) / MIN_THREAD_WORK);
    let lanes = if short < LANES / 4 { 1 } else { LANES };
    memory::expect(port.bytes() + size_of::<f64>() * long * (short + lanes * threads.max(1)))?;

    let reflections = Mutex::new(Vec::from_iter((0..short).map(|_| Reflection::default())));
    in_parallel(short, threads, &|k| {
        let reflection = Reflection::draw(normal, k * long, long - k)?;
        reflections.lock()[k] = reflection;
        Ok(())
    })?;
    let reflections = reflections.into_inner();
    let bytes = Mutex::new(zeroed_bytes(port.bytes())?);
    let size = port.dtype.size();
    let [row_stride, column_stride] = if rows < columns { [1, long] } else { [short, 1] };
    in_parallel(short.div_ceil(lanes), threads, &|task| {
        let first = task * lanes;
        let reflections = &reflections[..short.min(first + lanes)];
        let mut buffer = memory::collected(std::iter::repeat_n(0.0, long * lanes + LANES))?;
        // A row that starts at a cache line is loaded and stored faster.
        let start = buffer.as_ptr().align_offset(64).min(LANES);
        let block = &mut buffer[start..][..long * lanes];
        for (column, reflection) in reflections.iter().enumerate().skip(first) {
            block[column * lanes + column - first] = reflection.sign;
        }
        match lanes {
            LANES => pulp::Arch::new().dispatch(ReflectTask(reflections, block.as_chunks_mut().0)),
            _ => reflect::<1>(reflections, block.as_chunks_mut().0),
        }
        let mut bytes = bytes.lock();
        for (row, values) in block.chunks_exact(lanes).enumerate() {
            for (column, value) in (first..short).zip(values) {
                let slot = &mut bytes[(row * row_stride + column * column_stride) * size..][..size];
                Value::Float(gain * value).write(port.dtype, slot);
            }
        }
        Ok(())
    })?;
    Ok(HostTensor::from_bytes(port.dtype, &[port.count()], bytes.into_inner()))
}

impl Reflection {
    /// The reflection that takes the first axis to the direction of the `len` normal values from position `first` on.
    fn draw(normal: &RandomFill, first: usize, len: usize) -> Result<Self> {
        let mut u = memory::collected(std::iter::repeat_n(0.0_f64, len))?;
        normal.write(first, bytemuck::cast_slice_mut(&mut u));
        let norm = u.iter().map(|x| x * x).sum::<f64>().sqrt();
        let sign = -u[0].signum();
        u[0] -= sign * norm;
        let scale = if norm == 0.0 { 0.0 } else { 1.0 / (norm * u[0].abs()).sqrt() };
        u.iter_mut().for_each(|x| *x *= scale);
        Ok(Self { u, sign })
    }
}

struct ReflectTask<'a>(&'a [Reflection], &'a mut [[f64; LANES]]);

impl pulp::WithSimd for ReflectTask<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        reflect(self.0, self.1);
    }
}

/// Applies the reflections to the columns of `block`, from the last to the first. Each pass over the rows applies one,
/// and takes the dot products that the next one needs.
#[inline(always)]
fn reflect<const N: usize>(reflections: &[Reflection], block: &mut [[f64; N]]) {
    let last = reflections.len() - 1;
    let mut dots = [0.0; N];
    for (row, &u) in block[last..].iter().zip(&reflections[last].u) {
        dots = plus_scaled(dots, u, *row);
    }
    for k in (1..=last).rev() {
        let next = &reflections[k - 1].u;
        let mut next_dots = plus_scaled([0.0; N], next[0], block[k - 1]);
        for ((row, &u), &next_u) in block[k..].iter_mut().zip(&reflections[k].u).zip(&next[1..]) {
            *row = plus_scaled(*row, -u, dots);
            next_dots = plus_scaled(next_dots, next_u, *row);
        }
        dots = next_dots;
    }
    for (row, &u) in block.iter_mut().zip(&reflections[0].u) {
        *row = plus_scaled(*row, -u, dots);
    }
}

#[inline(always)]
fn plus_scaled<const N: usize>(mut sums: [f64; N], factor: f64, terms: [f64; N]) -> [f64; N] {
    for lane in 0..N {
        sums[lane] += factor * terms[lane];
    }
    sums
}

/// Calls `task` with each number below `count`, from the highest. If a thread cannot start, the others do its share.
fn in_parallel(count: usize, threads: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    let numbers = Mutex::new(0..count);
    let work = || std::iter::from_fn(|| numbers.lock().next_back()).try_for_each(task);
    std::thread::scope(|scope| {
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers = Vec::from_iter((1..threads.min(count)).map_while(start));
        helpers.into_iter().fold(work(), |result, helper| result.and(helper.join().expect("no task panics")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::DType;
    use crate::graph::Init;

    #[test]
    fn the_number_of_threads_changes_no_bit() {
        let port = Port { name: "w".to_owned(), dtype: DType::F64, shape: [300, 210][..].into() };
        let normal = Init::Orthogonal { gain: 1.0 }.random_fill(&port, 3).unwrap();
        assert!(orthogonal(&port, 1.0, &normal, 1).unwrap() == orthogonal(&port, 1.0, &normal, 3).unwrap());
    }
}
