//! Element types and shapes.

pub(crate) mod dtype;
pub(crate) mod element;
pub(crate) mod non_finite;
pub(crate) mod numbers;
pub(crate) mod shape;
