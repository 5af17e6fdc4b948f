use refrain::{After, DType, Error};

use crate::support::{engine, floats, on_device};

#[test]
fn each_place_counts_its_bytes_and_their_peaks() {
    let engine = engine();
    let start = engine.memory();
    let held = (engine.zeros(DType::U8, [3 << 20]).unwrap(), engine.pinned::<u8>([1024]).unwrap());
    let full = engine.memory();
    assert_eq!((full.device - start.device, full.pinned), (3 << 20, 1024));
    assert_eq!((full.reserved_device - start.reserved_device, full.reserved_pinned), (3 << 20, 1 << 20));

    drop(held);
    engine.sync_all().unwrap();
    let idle = engine.memory();
    assert_eq!((idle.device, idle.pinned, idle.peak_device, idle.peak_pinned), (start.device, 0, full.device, 1024));
    assert_eq!((idle.reserved_device, idle.reserved_pinned), (full.reserved_device, full.reserved_pinned));

    engine.release_memory().unwrap();
    let released = engine.memory();
    assert_eq!((released.reserved_device, released.reserved_pinned), (start.reserved_device, 0));
    assert_eq!((released.peak_reserved_device, released.peak_reserved_pinned), (full.reserved_device, 1 << 20));
    engine.reset_peaks();
    assert_eq!(engine.memory(), start);
    assert!((1..=engine.total_memory().unwrap()).contains(&engine.available_memory().unwrap()));
}

#[test]
fn a_steady_loop_takes_nothing_new_from_the_system_and_old_bytes_do_not_show() {
    let engine = engine();
    let round = || {
        for len in [10, 100_000, 1_000_000] {
            let mut tensor = on_device(&engine, &vec![1.0_f32; len], &[len]);
            let buffer = engine.pinned::<f32>([len]).unwrap();
            assert!(buffer.as_slice().iter().all(|&x| x == 0.0));
            assert!(floats(&engine.zeros(DType::F32, [len]).unwrap()).iter().all(|&x| x == 0.0));
            tensor.upload(&buffer, After::Uses).and_then(|_| engine.sync_all()).unwrap();
        }
        engine.memory().peak_reserved_device + engine.memory().peak_reserved_pinned
    };
    let first = round();
    // How soon a copy lets go of its memory can differ by one large slot in each place.
    assert!((0..20).all(|_| round() <= first + (8 << 20)));
}

#[test]
fn idle_memory_is_bounded_and_yields_to_the_budget() {
    let engine = engine();
    for mib in (1..=12).map(|step| (1.3_f64.powi(step) * 6.0) as usize) {
        engine.zeros(DType::U8, [mib << 20]).and_then(|_| engine.sync_all()).unwrap();
        assert!(engine.memory().reserved_device <= (mib + 257) << 20);
    }
    engine.set_memory_budget(Some(5 << 20));
    let _held = engine.zeros(DType::U8, [3 << 20]).unwrap();
    assert!(engine.memory().reserved_device <= 5 << 20);
    assert!(matches!(engine.zeros(DType::U8, [3 << 20]), Err(Error::OutOfMemory { needed, .. }) if needed == 3 << 20));
}
