use refrain::{DType, DeviceTensor, Engine, Graph, HostTensor, Pinned, Step, Tensor};

fn read_while_recording(x: Tensor) -> f32 {
    x.item()
}

fn branch_on_a_tensor(x: Tensor) {
    if x.gt(0) {}
}

fn outlive_the_graph() -> Tensor<'static> {
    Graph::new().scalar("x", DType::F32)
}

fn write_without_waiting(step: &mut Step, buffer: &mut Pinned<f32>) {
    let elements = buffer.as_mut_slice().unwrap();
    step.feed_pinned("x", buffer).unwrap();
    elements[0] = 1.0;
}

fn read_during_a_download(tensor: &DeviceTensor, buffer: &mut Pinned<f32>) -> f32 {
    let elements = buffer.as_slice();
    tensor.download(buffer).unwrap();
    elements[0]
}

fn rows_in_the_wrong_place(engine: &Engine, host: &HostTensor, table: &mut Pinned<f32>, rows: &mut DeviceTensor) {
    _ = engine.async_read::<f32>(host, rows, &[], &[], &[]);
    _ = engine.async_read(table, table, &[], &[], &[]);
    _ = engine.async_read(table, rows, &[[0]], &[], &[]);
    _ = engine.async_write(host, table, &[], &[]);
    _ = engine.async_write::<f32>(rows, rows, &[], &[]);
}

fn elements_that_are_not_plain_bytes(engine: &Engine) {
    _ = engine.pinned::<String>([1]);
}

fn main() {}
