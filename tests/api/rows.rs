//! `async_read` and `async_write`, outside a graph.

use refrain::{DType, Error};

use crate::support::{engine, fill_late, floats, on_device, pinned, refused};

/// Row `i` is full of `i`.
pub fn numbered(rows: usize, width: usize) -> Vec<f32> {
    (0..rows * width).map(|i| (i / width) as f32).collect()
}

#[test]
fn ranges_come_first_and_other_rows_stay() {
    let engine = engine();
    for width in [1, 3, 4, 130] {
        let wide = |rows: &[i32]| rows.iter().flat_map(|&row| vec![row as f32; width]).collect::<Vec<_>>();
        let mut table = pinned(&engine, &numbered(10, width), &[10, width]);
        let mut rows = on_device(&engine, &vec![-1.0_f32; 8 * width], &[8, width]);
        engine.async_read(&table, &mut rows, &[9, 0, 9], &[4, 10, 1], &[2, 0, 1]).unwrap();
        assert_eq!(floats(&rows), wide(&[4, 5, 1, 9, 0, 9, -1, -1]));
        engine.async_read(&table, &mut rows, &[7], &[], &[-5]).unwrap();
        engine.async_write(&rows, &mut table, &[0, 1, 9], &[3, 1, 1]).unwrap();
        assert_eq!(table.as_slice(), wide(&[7, 9, 1, 3, 4, 5, 6, 7, 8, 0]), "the later range wins");
    }
    let bytes = pinned(&engine, &[1_u8, 2, 3, 4, 5, 6], &[2, 3]);
    let mut rows = engine.zeros(DType::U8, [3, 3]).unwrap();
    engine.async_read(&bytes, &mut rows, &[1, 0], &[1], &[1]).unwrap();
    assert_eq!(floats(&rows), [4.0, 5.0, 6.0, 4.0, 5.0, 6.0, 1.0, 2.0, 3.0]);
}

#[test]
fn tables_without_rows_or_without_columns_work() {
    let engine = engine();
    for shape in [[0, 4], [3, 0]] {
        let mut table = engine.pinned::<f32>(shape).unwrap();
        let mut rows = engine.zeros(DType::F32, shape).unwrap();
        let index = vec![2; shape[0]];
        engine.async_read(&table, &mut rows, &index, &[0], &[0]).unwrap().wait().unwrap();
        engine.async_write(&rows, &mut table, &[0], &[shape[0] as i64]).unwrap().wait().unwrap();
        assert!(engine.async_read(&table, &mut rows, &[3], &[], &[]).is_err());
    }
}

/// The types allow no other place for an argument, and no list with several axes: see `tests/compile_fail`.
#[test]
fn every_check_comes_before_any_byte_moves() {
    let engine = engine();
    let other = crate::support::engine();
    let mut table = pinned(&engine, &numbered(6, 2), &[6, 2]);
    let mut rows = on_device(&engine, &[-1.0_f32; 8], &[4, 2]);

    let mut foreign_table = other.pinned::<f32>([6, 2]).unwrap();
    let mut foreign_rows = other.zeros(DType::F32, [4, 2]).unwrap();
    refused(engine.async_read(&foreign_table, &mut foreign_rows, &[], &[], &[]), "`src` belongs to another engine");
    refused(engine.async_read(&table, &mut foreign_rows, &[], &[], &[]), "`dst` belongs to another engine");
    refused(engine.async_write(&foreign_rows, &mut foreign_table, &[], &[]), "`src` belongs to another engine");
    refused(engine.async_write(&rows, &mut foreign_table, &[], &[]), "`dst` belongs to another engine");

    for shape in [&[8][..], &[4, 2, 1], &[4, 3], &[]] {
        let mut misfit = engine.zeros(DType::F32, shape).unwrap();
        refused(engine.async_read(&table, &mut misfit, &[], &[], &[]), "`dst`: expected rows of shape [2]");
        refused(engine.async_write(&misfit, &mut table, &[], &[]), "`src`: expected rows of shape [2]");
    }
    refused(engine.async_read(&engine.pinned::<f32>([]).unwrap(), &mut rows, &[], &[], &[]), "a first axis");
    let mut integers = engine.zeros(DType::I32, [4, 2]).unwrap();
    assert!(matches!(engine.async_read(&table, &mut integers, &[], &[], &[]), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(engine.async_write(&integers, &mut table, &[], &[]), Err(Error::DTypeMismatch { .. })));

    // The first range of each is good.
    let ranges: [(&[i64], &[i64], &str); 7] = [
        (&[0, 1], &[1], "2 offsets, but 1 counts"),
        (&[0, -1], &[1, 1], "range 1, of 1 rows from -1, is negative"),
        (&[0, 2], &[1, -1], "is negative"),
        (&[0, 5], &[1, 2], "ends past the 6 rows"),
        (&[0, 7], &[1, 0], "ends past the 6 rows"),
        (&[0, i64::MAX], &[1, i64::MAX], "ends past the 6 rows"),
        (&[0, 0], &[2, 3], "has only 4"),
    ];
    for (offset, count, words) in ranges {
        refused(engine.async_read(&table, &mut rows, &[], offset, count), words);
        refused(engine.async_write(&rows, &mut table, offset, count), words);
    }
    refused(engine.async_write(&rows, &mut table, &[], &[1]), "0 offsets, but 1 counts");
    refused(engine.async_read(&table, &mut rows, &[0; 5], &[], &[]), "do not fit the 4 rows");
    refused(engine.async_read(&table, &mut rows, &[0; 2], &[0], &[3]), "do not fit the 4 rows");
    refused(engine.async_read(&table, &mut rows, &[0, 6], &[0], &[1]), "index 6 at position 1");
    refused(engine.async_read(&table, &mut rows, &[-1], &[], &[]), "index -1 at position 0");

    engine.sync_all().unwrap();
    assert_eq!((floats(&rows), table.as_slice()), (vec![-1.0; 8], &numbered(6, 2)[..]));
}

#[test]
fn rows_move_in_the_order_of_the_calls_behind_a_slow_launch() {
    let engine = engine();
    let mut table = pinned(&engine, &numbered(4, 1), &[4, 1]);
    let mut fresh = engine.zeros(DType::F32, [1, 1]).unwrap();
    let mut reads: Vec<_> = (0..3).map(|_| engine.zeros(DType::F32, [2, 1]).unwrap()).collect();
    engine.async_read(&table, &mut reads[0], &[0], &[], &[]).unwrap().wait().unwrap();

    fill_late(&mut fresh, 9.0);
    // Each call has its own copy of the indices.
    let mut index = [1, 2];
    engine.async_read(&table, &mut reads[0], &index, &[], &[]).unwrap();
    engine.async_write(&fresh, &mut table, &[2], &[1]).unwrap();
    index[0] = 3;
    engine.async_read(&table, &mut reads[1], &index, &[], &[]).unwrap();
    engine.async_read(&table, &mut reads[2], &[], &[1], &[2]).unwrap();
    table.as_mut_slice().unwrap().fill(-1.0);
    assert_eq!(reads.iter().map(floats).collect::<Vec<_>>(), [[1.0, 2.0], [3.0, 9.0], [1.0, 9.0]]);
}
