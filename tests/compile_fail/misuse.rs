use refrain::{DType, Graph, Pinned, Step, Tensor};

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

fn main() {}
