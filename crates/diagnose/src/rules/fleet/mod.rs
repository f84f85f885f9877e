//! Nodes of a cluster that differ from the rest.

pub(crate) mod node_unreachable;
pub(crate) mod odd_node;
