//! Attention of a few queries over a cache: one pass over the keys for each query and head, in `f64`.

use half::{bf16, f16};

use crate::backend::cpu::team::Team;
use crate::base::{DType, Value};
use crate::compile::{AttentionKernel, CachedAttentionArgs, CachedAttentionKernel, HeadsLayout, MaskLayout};

const MAX_HEAD_SIZE: usize = 256;

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn run(team: &Team, kernel: &CachedAttentionKernel, args: CachedAttentionArgs<usize>) {
    let AttentionKernel { dtype, batch, heads, queries, .. } = kernel.attention;
    // Only a GPU's plan has a launch without the result. The one after it does all the work here.
    let rows = if args.result == 0 { 0 } else { batch * queries * heads };
    // SAFETY: passed on from the caller, and each task has its own row of the result.
    team.for_each(rows, |row| unsafe {
        match dtype {
            DType::BF16 => attend(kernel, &args, row, |x: bf16| x.to_f32().into(), bf16::from_f64),
            DType::F16 => attend(kernel, &args, row, |x: f16| x.to_f32().into(), f16::from_f64),
            DType::F32 => attend(kernel, &args, row, |x: f32| x.into(), |x| x as f32),
            DType::F64 => attend(kernel, &args, row, |x: f64| x, |x| x),
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("attention takes floats"),
        }
    });
}

/// # Safety
/// As for [`run`], with elements of type `T`.
unsafe fn attend<T: Copy>(
    kernel: &CachedAttentionKernel,
    args: &CachedAttentionArgs<usize>,
    row: usize,
    widen: impl Fn(T) -> f64,
    narrow: impl Fn(f64) -> T,
) {
    let own = &kernel.attention;
    let &AttentionKernel { heads, kv_heads, queries, keys, key_size, value_size, .. } = own;
    let [batch, query, head] = [row / heads / queries, row / heads % queries, row % heads];
    let number = |address: usize, dtype: DType, position: usize| {
        // SAFETY: each call names an element of an argument of that type.
        Value::read(dtype, unsafe {
            std::slice::from_raw_parts((address + position * dtype.size()) as _, dtype.size())
        })
    };
    let elements = |address: usize, HeadsLayout { strides, .. }, [position, head]: [usize; 2], size| {
        let first = batch * strides[0] + position * strides[1] + head * strides[2];
        // SAFETY: each call names a position and a head that the argument has.
        unsafe { std::slice::from_raw_parts((address as *const T).add(first), size) }
    };
    let span = |column: usize| {
        let [per_batch, per_row, per_number] = own.spans?;
        Some(number(args.spans, DType::I32, batch * per_batch + query * per_row + column * per_number).int())
    };
    let [first, end] =
        [(0, 0), (1, keys)].map(|(column, all)| span(column).map_or(all, |key| key.clamp(0, keys as i64) as usize));
    let mask = own.mask.filter(|_| span(2) != Some(0));
    let start =
        number(args.starts, DType::I64, batch * kernel.starts).int().clamp(0, (keys - kernel.new_rows) as i64) as usize;

    let q = elements(args.q, own.q, [query, head], key_size);
    let mut sums = [0.0; MAX_HEAD_SIZE];
    let mut largest = f64::NEG_INFINITY;
    let mut total = 0.0;
    for key in first..if own.causal { end.min(query + 1) } else { end } {
        let added = mask.map_or(0.0, |MaskLayout { additive, strides }| {
            let position = [batch, head, query, key].iter().zip(strides).map(|(at, stride)| at * stride).sum();
            match additive {
                true => number(args.mask, own.dtype.wide(), position).float(),
                false if number(args.mask, DType::Bool, position).is_true() => 0.0,
                false => f64::NEG_INFINITY,
            }
        });
        let kv_head = head / (heads / kv_heads);
        let [k, v] = match key.checked_sub(start).filter(|&new| new < kernel.new_rows) {
            Some(new) => [(args.new_k, kernel.new_k, new), (args.new_v, kernel.new_v, new)],
            None => [(args.k, own.k, key), (args.v, own.v, key)],
        };
        if added == f64::NEG_INFINITY {
            continue;
        }
        let mut dots = [0.0; 4];
        let k = elements(k.0, k.1, [k.2, kv_head], key_size);
        (0..key_size).for_each(|i| dots[i % 4] += widen(q[i]) * widen(k[i]));
        let score = own.scale.float() * dots.iter().sum::<f64>() + added;
        if score > largest {
            let factor = (largest - score).exp();
            sums[..value_size].iter_mut().for_each(|sum| *sum *= factor);
            total *= factor;
            largest = score;
        }
        let weight = if score == f64::NEG_INFINITY { 0.0 } else { (score - largest).exp() };
        total += weight;
        let v = elements(v.0, v.1, [v.2, kv_head], value_size);
        sums.iter_mut().zip(v).for_each(|(sum, &value)| *sum += weight * widen(value));
    }
    // SAFETY: the result is row-major, and this row is the task's own.
    let result = unsafe { std::slice::from_raw_parts_mut((args.result as *mut T).add(row * value_size), value_size) };
    result
        .iter_mut()
        .zip(sums)
        .for_each(|(result, sum)| *result = narrow(if total == 0.0 { 0.0 } else { sum / total }));
}
