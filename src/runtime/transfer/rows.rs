//! Copies of rows between a pinned table and the device. All arguments are checked before anything is copied.

use super::queue::TransferRequest;
use crate::backend::{CopyOp, Span, StreamId};
use crate::base::{Element, Error, Result, Site, bytes_of, shape};
use crate::runtime::{DeviceTensor, Engine, Pinned, Transfer};

/// One end of a copy, seen as `count` rows. `name` is the argument's, for errors.
struct RowView<'a> {
    name: &'static str,
    span: &'a Span,
    count: usize,
    row_bytes: usize,
}

impl RowView<'_> {
    fn slice(&self, first: usize, count: usize) -> Span {
        self.span.slice(first * self.row_bytes, count * self.row_bytes)
    }
}

/// A table and a tensor as rows, if their types and row shapes match. `names` are those of the two arguments.
#[track_caller]
fn row_views<'a, T: Element>(
    what: &str,
    names: [&'static str; 2],
    table: &'a Pinned<T>,
    tensor: &'a DeviceTensor,
) -> Result<[RowView<'a>; 2]> {
    let what = format!("{what}'s {}", names[1]);
    let advice = None;
    let at = Site::caller();
    if tensor.dtype() != T::DTYPE {
        return Err(Error::DTypeMismatch { what, expected: T::DTYPE.to_string(), found: tensor.dtype(), advice, at });
    }
    let expected = match (table.shape().split_first(), tensor.shape().split_first()) {
        (Some((&size, row)), Some((&count, tensor_row))) if tensor_row == row => {
            let row_bytes = shape::count(row) * size_of::<T>();
            let table = RowView { name: names[0], span: &table.buffer().span, count: size, row_bytes };
            return Ok([table, RowView { name: names[1], span: &tensor.buffer.span, count, row_bytes }]);
        }
        (Some((_, row)), _) => format!("rows of shape {row:?}, as {} has", names[0]),
        (None, _) => format!("a first axis of rows, here and in {}", names[0]),
    };
    Err(Error::ShapeMismatch { what, expected, found: tensor.shape().to_vec(), advice, at })
}

/// For each range, its bytes in the table and in the tensor. It also returns the total number of rows.
#[track_caller]
fn range_spans(
    what: &str,
    [table, tensor]: &[RowView<'_>; 2],
    offset: &[i64],
    count: &[i64],
) -> Result<(Vec<[Span; 2]>, usize)> {
    if offset.len() != count.len() {
        return Err(Error::argument(what, format!("there are {} offsets, but {} counts", offset.len(), count.len())));
    }
    let mut pairs = Vec::with_capacity(offset.len());
    let mut total = 0;
    for (number, (&offset, &count)) in offset.iter().zip(count).enumerate() {
        let problem = match (usize::try_from(offset), usize::try_from(count)) {
            (Ok(offset), Ok(count)) if offset + count > table.count => {
                format!("ends past the {} rows of {}", table.count, table.name)
            }
            (Ok(_), Ok(count)) if total + count > tensor.count => {
                format!("follows {total} rows, and {} has only {}", tensor.name, tensor.count)
            }
            (Ok(offset), Ok(count)) => {
                pairs.push([table.slice(offset, count), tensor.slice(total, count)]);
                total += count;
                continue;
            }
            _ => "is negative".to_owned(),
        };
        return Err(Error::argument(what, format!("range {number}, of {count} rows from {offset}, {problem}")));
    }
    Ok((pairs, total))
}

impl Engine {
    /// Copies rows of `src` to the first rows of `dst`: `count[i]` rows from `offset[i]` for each `i`, and then those
    /// that `index` names, which may repeat. The other rows of `dst` stay as they are. Without offsets, `count` is ignored.
    ///
    /// A row is a slice along the first axis. The copy takes its place among the launches, and the call does not wait.
    /// [`Table`](crate::Table) does the same inside a graph.
    #[track_caller]
    pub fn async_read<T: Element>(
        &self,
        src: &Pinned<T>,
        dst: &mut DeviceTensor,
        index: &[i64],
        offset: &[i64],
        count: &[i64],
    ) -> Result<Transfer> {
        const WHAT: &str = "async_read";
        src.expect_engine(WHAT, "`src`", self)?;
        self.expect_same_engine(WHAT, "`dst`", dst.engine())?;
        let views @ [table, tensor] = &row_views(WHAT, ["`src`", "`dst`"], src, dst)?;
        let (pairs, total) = range_spans(WHAT, views, offset, if offset.is_empty() { &[] } else { count })?;
        if total + index.len() > tensor.count {
            let reason = format!(
                "{total} rows of ranges and {} indices do not fit the {} rows of `dst`",
                index.len(),
                tensor.count
            );
            return Err(Error::argument(WHAT, reason));
        }
        if let Some(position) = index.iter().position(|row| !(0..table.count as i64).contains(row)) {
            let reason = format!(
                "index {} at position {position} is outside the {} rows of `src`",
                index[position], table.count
            );
            return Err(Error::argument(WHAT, reason));
        }
        let mut ops = Vec::with_capacity(1 + pairs.len());
        // The gather goes first, so that nothing has been copied if its kernel fails to load.
        if !index.is_empty() {
            let indices = self.0.allocator.pinned.alloc_copy_of(bytes_of(index))?;
            ops.push(CopyOp::Gather { table: table.span.clone(), indices, to: tensor.slice(total, index.len()) });
        }
        ops.extend(pairs.into_iter().map(|[from, to]| CopyOp::Memcpy { from, to }));
        self.start_transfer(TransferRequest {
            stream_id: StreamId::Compute,
            after: &[],
            from: Some(src.buffer()),
            to: &dst.buffer,
            ops,
        })
    }

    /// Copies the first rows of `src` to `dst`: `count[i]` of them from `offset[i]` on, for each `i`. Where ranges overlap,
    /// the later wins. In all else it is like [`async_read`](Self::async_read).
    #[track_caller]
    pub fn async_write<T: Element>(
        &self,
        src: &DeviceTensor,
        dst: &mut Pinned<T>,
        offset: &[i64],
        count: &[i64],
    ) -> Result<Transfer> {
        const WHAT: &str = "async_write";
        self.expect_same_engine(WHAT, "`src`", src.engine())?;
        dst.expect_engine(WHAT, "`dst`", self)?;
        let (pairs, _) = range_spans(WHAT, &row_views(WHAT, ["`dst`", "`src`"], dst, src)?, offset, count)?;
        let ops = pairs.into_iter().map(|[to, from]| CopyOp::Memcpy { from, to }).collect();
        self.start_transfer(TransferRequest {
            stream_id: StreamId::Compute,
            after: &[],
            from: Some(&src.buffer),
            to: dst.buffer_to_write()?,
            ops,
        })
    }
}
