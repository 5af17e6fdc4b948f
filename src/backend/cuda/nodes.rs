//! Says which launch of the plan each node of an executable graph belongs to.
//!
//! Instantiation copies a graph, and CUPTI reports the ids of the copied nodes. It can map them to the originals only
//! if it was attached at instantiation. So we rely on the driver numbering nodes in the order in which they were added:
//! first the graph's own nodes, and then those in its child graphs and in the bodies of its conditional nodes. A
//! removed node still uses up its number.

#[derive(Clone, Copy)]
pub(super) struct NodeInfo {
    /// `None` for a conditional node, for the kernel that sets its condition, and for the copies of a borrowed step.
    pub launch: Option<usize>,
    /// The width of the grid, if it is a generated kernel.
    pub blocks: Option<u32>,
}

#[derive(Default)]
pub(super) struct NodeTable {
    outer: Vec<NodeInfo>,
    nested: Vec<NodeInfo>,
}

impl NodeTable {
    /// Notes the `count` nodes of a launch.
    pub fn add(&mut self, launch: usize, count: usize, blocks: Option<u32>, is_in_body: bool) {
        let nodes = if is_in_body { &mut self.nested } else { &mut self.outer };
        nodes.extend(std::iter::repeat_n(NodeInfo { launch: Some(launch), blocks }, count));
    }

    /// Notes the `count` nodes in the child graph of a launch.
    pub fn add_child(&mut self, launch: usize, count: usize) {
        self.add(launch, count, None, true);
    }

    /// Notes `count` nodes that belong to no launch.
    pub fn add_others(&mut self, count: usize, is_in_body: bool) {
        let nodes = if is_in_body { &mut self.nested } else { &mut self.outer };
        nodes.extend(std::iter::repeat_n(NodeInfo { launch: None, blocks: None }, count));
    }

    /// The launch of each node that runs in every replay.
    pub fn unconditional(&self) -> impl Iterator<Item = usize> {
        self.outer.iter().filter_map(|node| node.launch)
    }

    pub fn get(&self, number: usize) -> Option<&NodeInfo> {
        self.outer.get(number).or_else(|| self.nested.get(number - self.outer.len()))
    }
}
