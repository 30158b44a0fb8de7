//! The one operator that is built in.

use super::{Call, Operator, OutputRequest, Spec};
use crate::base::error::Result;
use crate::blob::expect_addable;

/// The sum of two blobs of one shape and float type, on the CPU or a GPU.
///
/// Where it can, the executor skips this node and has the later input's operator add into the
/// earlier input: see [`Operator::can_add_to`].
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "_grad_add")]
pub struct Add;

impl Operator for Add {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [left, right] = Spec::exactly(inputs)?;
        left.expect(right).and(expect_addable(left.dtype()))?;
        Ok(vec![left.clone()])
    }

    fn in_place(&self, _: usize) -> Option<usize> {
        Some(0)
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        if call.request(0) == OutputRequest::Null {
            return Ok(());
        }
        // In place, the output is the first input, and the copy does nothing.
        let mut sum = call.outputs[0].0.alias();
        sum.copy_on(call.input(0)?, call.stream.as_ref())?;
        sum.combine_on(1.0, Some(call.input(1)?), call.stream.as_ref())
    }
}
