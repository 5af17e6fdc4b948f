//! Tables: variables that stay in pinned host memory, and whose rows kernels read and write in place.
//!
//! A read is a gather, and a write is deferred to the commit. A read that is recorded after a write therefore searches
//! the pending writes first.

use super::{CheckKind, Graph, Init, Mistake, Op, Recorded, Role, RowWrite, Tensor, Var};
use crate::base::{DType, IntoShape};

/// A handle to a table of a [`Graph`]. Its rows are the slices along its first axis.
///
/// Reads and writes take effect in the order of recording, with fresh indices and ranges at each launch. If one of
/// those is out of range, the launch fails and writes no row.
///
/// ```
/// # use refrain::{DType, Graph, Init};
/// let g = Graph::new();
/// let table = g.table("words", DType::F32, [1_000_000, 64], Init::Normal { mean: 0.0, std: 0.1 });
/// let tokens = g.input("tokens", DType::I64, [256]);
/// let rows = table.read(tokens);
/// let loss = rows.square().mean_all();
/// table.add(tokens, -0.1 * loss.grad(rows));
/// # g.check().unwrap();
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Table<'g>(pub(crate) Var<'g>);

impl Graph {
    /// Declares a variable that stays in pinned host memory, so it may be larger than the device. Only the rows that a
    /// launch names are transferred. It is shared, read, written and saved like any [`state`](Self::state).
    #[track_caller]
    pub fn table(&self, name: impl AsRef<str>, dtype: DType, shape: impl IntoShape, init: Init) -> Table<'_> {
        Table(self.user_variable(Role::Table, name.as_ref(), dtype, &shape.into_shape(), init))
    }
}

impl<'g> Table<'g> {
    /// The name under which the engine keeps the table.
    pub fn name(self) -> String {
        self.0.name()
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.0.shape()
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.0.dtype()
    }

    /// The rows that `index` names, with its axes in front. Take a gradient for the result, not for the table.
    #[track_caller]
    pub fn read(self, index: Tensor<'g>) -> Tensor<'g> {
        self.0.graph().call("read", || self.read_rows(self.checked_rows(index)?)?.reshape_to(&self.read_shape(index)?))
    }

    /// Replaces the rows that `index` names by `values`, which have the shape that [`read`](Self::read) gives. Of equal
    /// indices the last wins.
    #[track_caller]
    pub fn write(self, index: Tensor<'g>, values: Tensor<'g>) {
        self.0.graph().attempt("write", || self.put(self.checked_rows(index)?, self.as_rows(index, values)?));
    }

    /// Adds `values` to the rows that `index` names. Equal indices all add, in a fixed order.
    #[track_caller]
    pub fn add(self, index: Tensor<'g>, values: Tensor<'g>) {
        self.0.graph().attempt("add", || {
            let rows = self.checked_rows(index)?;
            let values = self.as_rows(index, values)?;
            let count = rows.numel();
            let order = rows.argsort(0);
            // Equal indices get the same group number, and the values of each group are summed.
            let sorted = rows.gather_unchecked(0, order)?;
            let groups = sorted.ne(shift_right(sorted, -1)).cast(DType::I64).cumsum(0) - 1;
            let groups = groups.scatter_add_zeros(0, order, count)?;
            self.put(
                rows,
                self.read_rows(rows)? + values.scatter_add_zeros(0, groups, count)?.gather_unchecked(0, groups)?,
            )
        });
    }

    /// `dst` with rows of the table in place of its first ones: `count[i]` rows from `offset[i]` for each `i`, and then
    /// those that `index` names. The three have one axis, and may be empty. This is the recorded form of
    /// [`Engine::async_read`](crate::Engine::async_read).
    #[track_caller]
    pub fn async_read(self, dst: Tensor<'g>, index: Tensor<'g>, offset: Tensor<'g>, count: Tensor<'g>) -> Tensor<'g> {
        let graph = self.0.graph();
        graph.call("async_read", || {
            let size = self.expect_rows("`dst`", dst)?;
            let index = self.index_list("`index`", index)?;
            let Some(spare) = size.checked_sub(index.numel()) else {
                return Err(Mistake::shape(
                    format!("`dst` to have a row for each of {} indices", index.numel()),
                    &dst.dims()?,
                ));
            };
            if graph.own(offset)?.numel() == 0 {
                return Ok(
                    graph.concat(&[self.read_rows(self.checked_rows(index)?)?, dst.slice(0, index.numel()..)], 0)
                );
            }
            let (ranged, total) =
                self.expand_ranges(offset, count, size, spare, "`dst` has too few rows for the ranges and indices")?;
            let after = graph.arange(size) - total;
            let listed = if index.numel() > 0 {
                self.checked_rows(index)?.gather_unchecked(0, after)?
            } else {
                after.zeros_like()
            };
            let read = self.read_rows(after.lt(0).if_else(ranged, listed))?;
            Ok(per_row(after.lt(index.numel() as i64), dst)?.if_else(read, dst))
        })
    }

    /// Writes the first rows of `src` to the table: `count[i]` of them from `offset[i]` on, for each `i`. Where ranges
    /// overlap, the later wins. This is the recorded form of [`Engine::async_write`](crate::Engine::async_write).
    #[track_caller]
    pub fn async_write(self, src: Tensor<'g>, offset: Tensor<'g>, count: Tensor<'g>) {
        self.0.graph().attempt("async_write", || {
            let size = self.expect_rows("`src`", src)?;
            let (ranged, total) =
                self.expand_ranges(offset, count, size, size, "`src` has too few rows for the ranges")?;
            self.put(self.0.graph().arange(size).lt(total).if_else(ranged, -1), src)
        });
    }

    fn size(self) -> Recorded<usize> {
        Ok(self.0.get().dims()?[0])
    }

    fn checked_rows(self, index: Tensor<'g>) -> Recorded<Tensor<'g>> {
        self.0.graph().own(index)?.checked_index(self.size()?, None)?.reshape_to(&[index.numel()])
    }

    fn read_shape(self, index: Tensor<'g>) -> Recorded<Vec<usize>> {
        Ok([&index.dims()?, &self.0.get().dims()?[1..]].concat())
    }

    /// `values`, which hold a row for each of `index`, with one axis of rows.
    fn as_rows(self, index: Tensor<'g>, values: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let shape = self.read_shape(index)?;
        let found = self.0.graph().own(values)?.dims()?;
        if *found != *shape {
            return Err(Mistake::shape(format!("values of shape {shape:?}"), &found));
        }
        let rows = values.reshape_to(&[&[index.numel()], &shape[index.ndim()..]].concat())?;
        self.expect_rows("the values", rows).map(|_| rows)
    }

    /// The number of rows of a tensor whose rows are like the table's.
    pub(crate) fn expect_rows(self, what: &str, rows: Tensor<'g>) -> Recorded<usize> {
        let own = self.0.get().dims()?;
        let found = self.0.graph().own(rows)?.dims()?;
        if found.get(1..) != own.get(1..) {
            return Err(Mistake::shape(format!("{what} to have rows of shape {:?}", &own[1..]), &found));
        }
        if rows.dtype() != self.dtype() {
            return Err(Mistake::dtype(format!("{what} to be {}", self.dtype()), rows.dtype()));
        }
        Ok(found[0])
    }

    fn index_list(self, what: &str, list: Tensor<'g>) -> Recorded<Tensor<'g>> {
        match self.0.graph().own(list)?.dims()?[..] {
            [_] => list.as_indices(),
            ref found => Err(Mistake::shape(format!("{what} to have one axis"), found)),
        }
    }

    /// Concatenates the ranges into a list of `size` row numbers, and returns it with the number of entries that the
    /// ranges fill. The launch fails with the message `too_many` if that is more than `max_rows`.
    fn expand_ranges(
        self,
        offset: Tensor<'g>,
        count: Tensor<'g>,
        size: usize,
        max_rows: usize,
        too_many: &str,
    ) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
        let graph = self.0.graph();
        let offset = self.index_list("`offset`", offset)?;
        let count = self.index_list("`count`", count)?;
        if count.numel() != offset.numel() {
            return Err(Mistake::shape(format!("a `count` for each of {} offsets", offset.numel()), &count.dims()?));
        }
        let rows = self.size()?;
        let ends = count.cumsum(0);
        let fail =
            |failed, message: &str| graph.fail_where(CheckKind::Required { message: message.to_owned() }, failed, None);
        fail(offset.lt(0) | count.lt(0), "a range has a negative offset or count")?;
        fail(
            count.gt(graph.full(DType::I64, [], rows as i64) - offset),
            &format!("a range ends past the table's {rows} rows"),
        )?;
        fail(ends.gt(max_rows as i64), too_many)?;
        // A row number is its position in the list plus a shift, which changes only where a range starts.
        let starts = ends - count;
        let shifts = offset - (ends - count);
        let changes = (shifts - shift_right(shifts, 0)).scatter_add_zeros(0, starts, size)?;
        Ok((changes.cumsum(0) + graph.arange(size), count.sum_all()))
    }

    /// The rows with these numbers, as the writes so far have left them.
    fn read_rows(self, rows: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let graph = self.0.graph();
        let number = self.0.number()?;
        let mut writes = graph.state.borrow().trace.writes.clone();
        writes.retain(|write| write.variable == number);
        writes.into_iter().try_fold(self.0.get().gather_unchecked(0, rows)?, |old, write| {
            let [written, values] = [write.rows, write.values].map(|id| Tensor::new(graph, id));
            let order = written.argsort(0);
            let sorted = written.gather_unchecked(0, order)?;
            let last = written.numel() as i64 - 1;
            // A binary search for the last position whose written row is at most the wanted row.
            let mut position = rows.zeros_like();
            for bit in (0..i64::BITS - last.leading_zeros()).rev() {
                let candidate = (position + (1_i64 << bit)).minimum(last);
                position = sorted.gather_unchecked(0, candidate)?.le(rows).if_else(candidate, position);
            }
            Ok(per_row(sorted.gather_unchecked(0, position)?.eq(rows), old)?
                .if_else(values.gather_unchecked(0, order.gather_unchecked(0, position)?)?, old))
        })
    }

    fn put(self, rows: Tensor<'g>, values: Tensor<'g>) -> Recorded<()> {
        let graph = self.0.graph();
        // Later reads need both, also after a `when` block has ended, and no gradient flows through them.
        let gated_detach = |tensor: Tensor<'g>, otherwise: i64| {
            let gated = graph.if_taken_else(tensor, otherwise)?;
            graph.unconditionally(|| graph.add_node(Op::Detach, None, &[gated]))
        };
        if values.numel() == 0 { Ok(()) } else { self.add_write(gated_detach(rows, -1)?, gated_detach(values, 0)?) }
    }

    /// Adds a [`RowWrite`], whose operands fit the table and each other.
    pub(crate) fn add_write(self, rows: Tensor<'g>, values: Tensor<'g>) -> Recorded<()> {
        let graph = self.0.graph();
        graph.refuse_in_loop("a write to a table")?;
        let write =
            RowWrite { variable: self.0.number()?, rows: rows.id()?, values: values.id()?, origin: graph.origin() };
        graph.state.borrow_mut().trace.writes.push(write);
        Ok(())
    }
}

/// Shifts a list right by one element, and puts `first` in front.
fn shift_right(list: Tensor<'_>, first: i64) -> Tensor<'_> {
    list.pad(0, 1, 0, first).slice(0, ..list.numel())
}

/// A mask with one element a row, in a shape that broadcasts to `like`.
fn per_row<'g>(mask: Tensor<'g>, like: Tensor<'g>) -> Recorded<Tensor<'g>> {
    mask.reshape_to(&[vec![mask.numel()], vec![1; like.dims()?.len() - 1]].concat())
}
