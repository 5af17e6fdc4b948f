//! Copies between host, pinned and device memory. A launch with `late` in it takes at least `DELAY`, so a lower bound
//! on the elapsed time shows that a copy waited for it.

use std::sync::{Mutex, mpsc};
use std::time::Instant;

use refrain::{After, CustomOp, DType, DeviceTensor, Engine, Error, Graph, HostTensor, Init, Target, Transfer};

use crate::support::{DELAY, engine, fill_late, floats, late, on_device, pinned, refused, skip};

/// Sizes whose inputs and outputs lie in a frame's pinned part, and in its device part.
const SIZES: [usize; 2] = [5, 70_001];

fn zeros(engine: &Engine, len: usize) -> DeviceTensor {
    engine.zeros(DType::F32, [len]).unwrap()
}

/// Queues a slow launch that touches no tensor of the caller's, and returns a time before it began.
fn keep_busy(engine: &Engine) -> Instant {
    fill_late(&mut zeros(engine, 1), 1.0)
}

#[test]
fn every_type_and_size_goes_round_all_routes() {
    let first = engine();
    let second = engine();
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::F16, DType::I32, DType::I64, DType::U8, DType::Bool] {
        for shape in [&[][..], &[0, 3], &[7, 3], &[300_001]] {
            let count = shape.iter().product();
            let values: Vec<_> = (0..count).map(|i| (i % 7 % 2) as u8 ^ 1).collect();
            let values = HostTensor::new(&values, shape).unwrap().convert(dtype).unwrap();
            let mut flat = second.zeros(dtype, [count]).unwrap();
            let mut back = first.zeros(dtype, shape).unwrap();
            assert!(back.to_host().unwrap().wait().unwrap().to_vec::<u8>().unwrap().iter().all(|&x| x == 0));
            first.upload(&values).unwrap().deep_copy().unwrap().copy_to(&mut flat, 1).unwrap();
            flat.copy_to(&mut back, 3).unwrap();
            assert!(back.to_host().unwrap().wait().unwrap() == values, "{dtype}{shape:?}");
        }
    }
}

#[test]
fn ends_that_do_not_fit_are_refused_and_nothing_moves() {
    let engine = engine();
    let other = crate::support::engine();
    let mut tensor = on_device(&engine, &[1.0_f32; 6], &[2, 3]);
    let mut integers = engine.pinned::<i32>([6]).unwrap();
    let mut short = engine.pinned::<f32>([5]).unwrap();
    let host = |dtype, len| HostTensor::new(&vec![0_u8; len], [len]).unwrap().convert(dtype).unwrap();
    let types = [
        tensor.upload(&integers, After::Uses),
        tensor.upload_host(&host(DType::I32, 6), After::Uses),
        tensor.download(&mut integers),
        other.zeros(DType::I32, [6]).unwrap().copy_to(&mut tensor, 0),
    ];
    assert!(types.iter().all(|result| matches!(result, Err(Error::DTypeMismatch { at, .. }) if at.file() == file!())));
    let sizes = [
        tensor.upload(&short, After::Launches),
        tensor.upload_host(&host(DType::F32, 7), After::Uses),
        tensor.download(&mut short),
        zeros(&other, 0).copy_to(&mut tensor, 0),
    ];
    assert!(sizes.iter().all(|result| matches!(result, Err(Error::ShapeMismatch { at, .. }) if at.file() == file!())));
    let mut foreign = other.pinned::<f32>([6]).unwrap();
    refused(tensor.upload(&foreign, After::Uses), "another engine");
    refused(tensor.download(&mut foreign), "another engine");
    refused(zeros(&other, 6).copy_to(&mut tensor, DeviceTensor::PEER_STREAMS), "no stream 4");
    assert!(matches!(engine.zeros(DType::U8, [1 << 40, 2]), Err(Error::SizeOverflow { .. })));
    assert!(matches!(engine.zeros(DType::F64, [1 << 40]), Err(Error::OutOfMemory { .. })));
    assert!(floats(&tensor) == [1.0; 6] && short.as_slice() == [0.0; 5] && foreign.as_slice() == [0.0; 6]);
}

#[test]
fn each_copy_waits_for_the_launches_that_its_rule_names() {
    type Copy = fn(&mut DeviceTensor, &mut DeviceTensor) -> Transfer;
    // Whether the sender is the busy one, the number of elements, and the copy.
    let rules: [(&str, bool, usize, Copy); 7] = [
        ("upload", true, 4, |own, _| own.upload(&own.engine().pinned::<f32>([4]).unwrap(), After::Launches).unwrap()),
        ("download", true, 4, |own, _| own.download(&mut own.engine().pinned::<f32>([4]).unwrap()).unwrap()),
        ("empty download", true, 0, |own, _| own.download(&mut own.engine().pinned::<f32>([0]).unwrap()).unwrap()),
        ("sender", true, 4, |own, other| own.copy_to(other, 0).unwrap()),
        ("empty, sender", true, 0, |own, other| own.copy_to(other, 2).unwrap()),
        ("receiver", false, 4, |own, other| own.copy_to(other, 1).unwrap()),
        ("same device", true, 4, |own, _| own.copy_to(&mut zeros(own.engine(), 4), 0).unwrap()),
    ];
    let sender = engine();
    let receiver = engine();
    for (rule, is_sender_busy, len, copy) in rules {
        let mut own = zeros(&sender, len);
        let mut other = zeros(&receiver, len);
        copy(&mut own, &mut other).wait().unwrap();
        let start = keep_busy(if is_sender_busy { &sender } else { &receiver });
        copy(&mut own, &mut other).wait().unwrap();
        assert!(start.elapsed() >= DELAY, "{rule}");
    }
}

#[test]
fn a_plain_upload_and_an_empty_copy_pass_a_launch_that_is_held() {
    let engine = engine();
    let other = crate::support::engine();
    if engine.device().target() != Target::Cpu {
        return skip(
            "holding a launch, which would hold up other tests on a GPU; `benches/transfers` shows the overlap",
        );
    }
    let (open, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    let op = CustomOp::new("gate", move |_, y| {
        y[0].as_mut_slice()?[0] = gate.lock().unwrap().recv_timeout(std::time::Duration::from_secs(60)).is_ok();
        Ok(())
    });
    let g = Graph::new();
    g.output("was_opened", g.custom(&op.output(DType::Bool, []), &[])[0]);
    let run = engine.capture(&g).unwrap().replay().unwrap();
    let mut tensor = zeros(&engine, 2);
    tensor.upload(&pinned(&engine, &[1.0_f32, 2.0], &[2]), After::Uses).unwrap().wait().unwrap();
    zeros(&other, 0).copy_to(&mut zeros(&engine, 0), 0).unwrap().wait().unwrap();
    let download = tensor.to_proto().unwrap();
    assert!(!download.is_done());
    open.send(()).unwrap();
    assert!(run.item::<bool>("was_opened").unwrap() && download.wait().is_ok());
}

#[test]
fn every_reader_of_a_tensor_waits_for_its_slow_writer() {
    let engine = engine();
    let other = crate::support::engine();
    for len in SIZES {
        let g = Graph::new();
        g.output("y", g.input("x", DType::F32, [len]) * 1);
        let mut step = engine.capture(&g).unwrap();
        let mut tensor = zeros(&engine, len);
        let mut peer = zeros(&other, len);
        let mut buffer = engine.pinned::<f32>([len]).unwrap();

        fill_late(&mut tensor, 1.0);
        tensor.download(&mut buffer).unwrap();
        assert_eq!(buffer.as_slice(), vec![1.0; len]);
        fill_late(&mut tensor, 2.0);
        tensor.copy_to(&mut peer, 0).unwrap();
        assert_eq!(floats(&peer), vec![2.0; len]);
        fill_late(&mut tensor, 3.0);
        assert_eq!(floats(&tensor.deep_copy().unwrap()), vec![3.0; len]);
        fill_late(&mut tensor, 4.0);
        step.feed_device("x", &tensor).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), vec![4.0; len]);
        fill_late(&mut tensor, 5.0);
        tensor.download(&mut buffer).and_then(|_| step.feed_pinned("x", &buffer)).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), vec![5.0; len]);
    }
}

#[test]
fn the_stream_of_the_launches_waits_for_a_slow_writer_on_another() {
    let engine = engine();
    let other = crate::support::engine();
    let len = SIZES[1];
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [len]) * 1);
    let mut step = engine.capture(&g).unwrap();
    let mut table = engine.pinned::<f32>([len]).unwrap();
    let mut tensor = zeros(&engine, len);
    let mut peer = zeros(&other, len);
    let mut send_late = |tensor: &mut DeviceTensor, value| {
        let start = fill_late(&mut peer, value);
        peer.copy_to(tensor, 0).map(|_| start).unwrap()
    };
    send_late(&mut tensor, 1.0);
    assert_eq!(floats(&tensor.deep_copy().unwrap()), vec![1.0; len]);
    send_late(&mut tensor, 2.0);
    engine.async_write(&tensor, &mut table, &[0], &[len as i64]).unwrap();
    assert_eq!(table.as_slice(), vec![2.0; len]);
    send_late(&mut tensor, 3.0);
    engine.async_read(&table, &mut tensor, &[], &[0], &[len as i64]).and_then(|_| other.sync_all()).unwrap();
    assert_eq!(floats(&tensor), vec![2.0; len]);
    send_late(&mut tensor, 4.0);
    step.feed_device("x", &tensor).unwrap();
    assert_eq!(step.replay().unwrap().vec::<f32>("y").unwrap(), vec![4.0; len]);

    let start = send_late(&mut tensor, 5.0);
    engine.sync_all().unwrap();
    assert!(start.elapsed() >= DELAY, "the receiver's `sync_all` waits for a copy to it");
}

#[test]
fn a_download_waits_for_a_feed_of_its_buffer() {
    let engine = engine();
    let other = crate::support::engine();
    let len = SIZES[1];
    let g = Graph::new();
    g.output("y", g.input("held", DType::F32, [1]) + g.input("x", DType::F32, [len]));
    let mut step = engine.capture(&g).unwrap();
    let mut buffer = pinned(&engine, &vec![2.0_f32; len], &[len]);
    let mut held = zeros(&engine, 1);
    let mut peer = zeros(&other, 1);
    let empty = zeros(&engine, len);
    fill_late(&mut peer, 1.0);
    peer.copy_to(&mut held, 0).and_then(|_| step.feed_device("held", &held)).unwrap();
    step.feed_pinned("x", &buffer).and_then(|()| empty.download(&mut buffer)).unwrap();
    assert!(step.replay().unwrap().vec::<f32>("y").unwrap() == vec![3.0; len] && buffer.as_slice() == vec![0.0; len]);
}

#[test]
fn every_writer_waits_for_the_slow_uses_before_it() {
    let engine = engine();
    for len in SIZES {
        let [mut ones, twos] = [1.0_f32, 2.0].map(|value| pinned(&engine, &vec![value; len], &[len]));
        let mut tensor = zeros(&engine, len);
        let mut copy = engine.pinned::<f32>([len]).unwrap();
        fill_late(&mut tensor, 9.0);
        tensor.upload(&ones, After::Uses).unwrap();
        assert_eq!(floats(&tensor), vec![1.0; len], "a write after a write");

        keep_busy(&engine);
        tensor.download(&mut copy).and_then(|_| tensor.upload(&twos, After::Uses)).unwrap();
        assert_eq!(copy.as_slice(), vec![1.0; len], "a write after a read");

        keep_busy(&engine);
        tensor.upload(&ones, After::Launches).unwrap();
        ones.as_mut_slice().unwrap().fill(3.0);
        assert_eq!(floats(&tensor), vec![1.0; len], "the host's write after a read");

        // The copy that reads the tensor is held up by another engine, and this engine's launch is not.
        let other = crate::support::engine();
        let g = Graph::new();
        g.output("y", g.full(DType::F32, [len], 7));
        let mut step = engine.capture(&g).unwrap();
        let mut peer = zeros(&other, len);
        keep_busy(&other);
        tensor.copy_to(&mut peer, 0).unwrap();
        step.output_to("y", &mut tensor).and_then(|()| step.replay()).unwrap();
        assert_eq!((floats(&peer), floats(&tensor)), (vec![1.0; len], vec![7.0; len]), "an output after a read");
    }
}

#[test]
fn a_copy_keeps_both_ends_alive() {
    let engine = engine();
    let other = crate::support::engine();
    let mut tensor = zeros(&engine, 1000);
    let mut kept = zeros(&other, 1000);
    keep_busy(&engine);
    tensor.upload(&pinned(&engine, &[1.0_f32; 1000], &[1000]), After::Launches).unwrap();
    std::mem::forget(tensor.download(&mut engine.pinned::<f32>([1000]).unwrap()).unwrap());
    tensor.copy_to(&mut kept, 0).unwrap();
    drop(tensor);
    // These would reuse the memory of a source or destination that was freed too early.
    let crowd: Vec<_> = (0..4).map(|_| (pinned(&engine, &[2.0_f32; 1000], &[1000]), zeros(&engine, 1000))).collect();
    engine.sync_all().unwrap();
    assert!(crowd.iter().all(|(buffer, tensor)| buffer.as_slice() == [2.0; 1000] && floats(tensor) == [0.0; 1000]));
    drop((engine, crowd));
    assert_eq!(floats(&kept), [1.0; 1000]);
}

#[test]
fn callbacks_come_once_in_order_and_from_another_thread() {
    let engine = engine();
    let (sender, heard) = mpsc::channel();
    let full = zeros(&engine, 9);
    let empty = zeros(&engine, 0);
    let own = std::thread::current().id();
    let finished = full.to_host().unwrap();
    engine.sync_all().unwrap();
    keep_busy(&engine);
    let all = [finished, full.to_host().unwrap(), empty.to_host().unwrap(), full.to_host().unwrap()];
    for (number, transfer) in all.into_iter().enumerate() {
        let sender = sender.clone();
        let engine = engine.clone();
        transfer.on_done(move |tensor| {
            // A callback may wait for the stream that it came from, and one that panics stops no other.
            engine.sync_all().unwrap();
            sender.send((number, tensor.unwrap().shape()[0], std::thread::current().id() != own)).unwrap();
            std::panic::resume_unwind(Box::new(()));
        });
    }
    drop((sender, engine, full, empty));
    assert_eq!(heard.iter().collect::<Vec<_>>(), [(0, 9, true), (1, 9, true), (2, 0, true), (3, 9, true)]);
}

#[test]
fn a_transfer_is_a_future() {
    let mut tensor = zeros(&engine(), 2);
    fill_late(&mut tensor, 6.0);
    let mut transfer = tensor.to_host().unwrap();
    assert_eq!(pollster::block_on(&mut transfer).unwrap().to_vec::<f32>().unwrap(), [6.0; 2]);
    refused(pollster::block_on(transfer), "awaited already");
}

#[test]
fn sync_waits_for_compute_and_sync_all_for_every_stream() {
    let engine = engine();
    let other = crate::support::engine();
    let mut tensor = zeros(&engine, 4);
    let mut peer = zeros(&other, 4);
    // Only another engine holds this tensor up, so waiting for this engine's launches does not cover the copy.
    fill_late(&mut peer, 1.0);
    peer.copy_to(&mut tensor, 0).unwrap();
    let copy = tensor.copy_to(&mut zeros(&engine, 4), 0).unwrap();
    engine.sync().unwrap();
    assert!(copy.is_done());

    keep_busy(&other);
    let sent = tensor.copy_to(&mut peer, 2).unwrap();
    let up = tensor.upload(&engine.pinned::<f32>([4]).unwrap(), After::Uses).unwrap();
    let down = tensor.to_host().unwrap();
    engine.sync_all().unwrap();
    assert!(sent.is_done() && up.is_done() && down.is_done());
}

#[test]
fn a_loop_on_the_device_is_exact_with_many_launches_in_flight() {
    let engine = engine();
    for len in SIZES.into_iter().chain([0]) {
        let g = Graph::new();
        let next = g.input("x", DType::F32, [len]) + g.scalar("s", DType::F32);
        g.output("next", next);
        g.output("sum", next.cast(DType::F64).sum_all());
        let mut step = engine.capture(&g).unwrap();
        let mut state = zeros(&engine, len);
        let runs = (1..=100).map(|i| {
            step.feed("x", &vec![-1.0_f32; len]).unwrap();
            step.set("s", i).and_then(|()| step.feed_device("x", &state)).unwrap();
            step.output_to("next", &mut state).and_then(|()| step.replay()).unwrap()
        });
        let runs: Vec<_> = runs.collect();
        assert!(runs.iter().zip(1..).all(|(run, i)| run.item::<f64>("sum").unwrap() == (i * (i + 1) / 2 * len) as f64));
        assert_eq!(floats(&state), vec![5050.0; len]);
        refused(runs[0].vec::<f32>("next"), "`output_to`");

        // The last feed wins, and `output_to` is for one launch.
        step.feed_device("x", &state).and_then(|()| step.feed("x", &vec![1.0_f32; len])).unwrap();
        assert_eq!(step.replay().unwrap().vec::<f32>("next").unwrap(), vec![101.0; len]);
    }
}

#[test]
fn a_failed_discarded_or_dead_output_leaves_its_tensor_as_it_was() {
    let engine = engine();
    for len in SIZES {
        let g = Graph::new();
        let value = late(g.scalar("value", DType::F32));
        g.require_finite(value);
        g.when(value.gt(0), || g.output("y", value.broadcast_to([len])));
        let mut step = engine.capture(&g).unwrap();
        let mut tensor = zeros(&engine, len);
        let runs = [1.0, -1.0, f32::INFINITY, 2.0].map(|value| {
            step.set("value", value).and_then(|()| step.output_to("y", &mut tensor)).and_then(|()| step.replay())
        });
        assert_eq!([0, 1].map(|run| runs[run].as_ref().unwrap().is_dead("y").unwrap()), [false, true]);
        assert!(runs[2..].iter().all(|run| run.as_ref().map_err(Clone::clone).and_then(|run| run.wait()).is_err()));
        assert_eq!(floats(&tensor), vec![1.0; len]);
    }
}

#[test]
fn a_step_refuses_tensors_that_do_not_fit() {
    let engine = engine();
    let other = crate::support::engine();
    let g = Graph::new();
    g.output("y", g.input("x", DType::F32, [2, 2]) + g.state("w", DType::F32, [], Init::Zeros));
    let mut step = engine.capture(&g).unwrap();
    let misfits = [
        (zeros(&engine, 3), "4 elements"),
        (engine.zeros(DType::I32, [4]).unwrap(), "f32"),
        (zeros(&other, 4), "another engine"),
    ];
    for (mut tensor, words) in misfits {
        step.feed("x", &[0.0_f32; 4]).unwrap();
        refused(step.feed_device("x", &tensor), words);
        refused(step.output_to("y", &mut tensor), words);
        assert!(matches!(step.replay(), Err(Error::InputNotSet { .. })));
    }
    assert!(matches!(step.output_to("x", &mut zeros(&engine, 4)), Err(Error::UnknownName { .. })));
}

#[test]
fn threads_that_copy_both_ways_do_not_block_each_other() {
    let engines = [engine(), engine()];
    let sources = [0, 1].map(|side| on_device(&engines[side], &[side as f32; 64], &[64]));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let source = &sources[thread % 2];
            let receiver = &engines[1 - thread % 2];
            scope.spawn(move || {
                for round in 0..50 {
                    let mut tensor = zeros(receiver, 64);
                    source.copy_to(&mut tensor, round % DeviceTensor::PEER_STREAMS).unwrap();
                    assert_eq!(floats(&tensor), [(thread % 2) as f32; 64]);
                }
            });
        }
    });
}
