//! Says which launch of the plan each node of an executable graph belongs to.
//!
//! Instantiating copies a graph, and CUPTI names the copies. It tells of their originals only if it
//! was attached at the time. But the driver numbers them in the order in which they were added: first
//! the graph's own nodes, and then those in its child graphs and in the bodies of its conditional nodes. A node that was
//! removed keeps its number.

#[derive(Clone, Copy)]
pub(super) struct NodeUse {
    /// `None` for a conditional node, and for the kernel that decides it.
    pub launch: Option<usize>,
    /// The width of the grid, if it is a generated kernel.
    pub blocks: Option<u32>,
}

#[derive(Default)]
pub(super) struct NodeTable {
    outer: Vec<NodeUse>,
    nested: Vec<NodeUse>,
}

impl NodeTable {
    /// Notes the `count` nodes of a launch.
    pub fn add(&mut self, launch: usize, count: usize, blocks: Option<u32>, is_in_body: bool) {
        let nodes = if is_in_body { &mut self.nested } else { &mut self.outer };
        nodes.extend(std::iter::repeat_n(NodeUse { launch: Some(launch), blocks }, count));
    }

    /// Notes the `count` nodes in the child graph of a launch.
    pub fn add_child(&mut self, launch: usize, count: usize) {
        self.add(launch, count, None, true);
    }

    /// Notes a conditional node, and the kernel that decides it.
    pub fn add_conditional(&mut self) {
        self.outer.extend([NodeUse { launch: None, blocks: None }; 2]);
    }

    /// The launch of each node that runs in every replay.
    pub fn unconditional(&self) -> impl Iterator<Item = usize> {
        self.outer.iter().filter_map(|node| node.launch)
    }

    pub fn get(&self, number: usize) -> Option<&NodeUse> {
        self.outer.get(number).or_else(|| self.nested.get(number - self.outer.len()))
    }
}
