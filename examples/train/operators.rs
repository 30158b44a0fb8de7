//! The network's operators. Each declares what it can do in place or add to, and obeys its request.

use parablob::exec::{Call, Operator, OutputRequest, Spec};
use parablob::{Context, DType::*, Request, Result};

/// Runs `change` on each element of the first input and its position, giving the first output.
fn map_first_input(call: &Call, change: impl Fn(f32, usize) -> f32) -> Result<()> {
    let mut output = call.cpu_output::<f32>(0)?;
    if call.request(0) != OutputRequest::InPlace {
        output.copy_from_slice(&call.cpu_input(0)?);
    }
    output.iter_mut().enumerate().for_each(|(at, value)| *value = change(*value, at));
    Ok(())
}

/// For operators whose `N` inputs and one output are all alike.
fn elementwise<const N: usize>(inputs: &[Spec]) -> Result<Vec<Spec>> {
    let inputs = Spec::exactly::<N>(inputs)?;
    inputs.iter().try_for_each(|input| inputs[0].expect(input))?;
    Ok(vec![inputs[0].clone()])
}

/// A matrix product, of which either factor may be transposed.
pub struct Product([bool; 2]);

impl Product {
    pub const PLAIN: Self = Self([false, false]);
    pub const LEFT_TRANSPOSED: Self = Self([true, false]);
    pub const RIGHT_TRANSPOSED: Self = Self([false, true]);

    /// A factor's rows and columns, and the stride of each.
    fn factor(&self, index: usize, shape: &[usize]) -> ([usize; 2], [isize; 2]) {
        let rows = shape[0];
        let columns = shape[1];
        if self.0[index] {
            ([columns, rows], [1, columns as isize])
        } else {
            ([rows, columns], [columns as isize, 1])
        }
    }
}

impl Operator for Product {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [left, right] = Spec::exactly(inputs)?;
        let ([rows, inner], _) = self.factor(0, &left.axes::<2>(F32)?);
        let (right_shape @ [_, columns], _) = self.factor(1, &right.axes::<2>(F32)?);
        Spec::new(F32, [inner, columns])?.expect(&Spec::new(F32, right_shape)?)?;
        Ok(vec![Spec::new(F32, [rows, columns])?])
    }

    fn can_add_to(&self, _: usize) -> bool {
        true
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let ([rows, inner], [left_row, left_column]) = self.factor(0, call.input(0)?.shape());
        let ([_, columns], [right_row, right_column]) = self.factor(1, call.input(1)?.shape());
        let left = call.cpu_input(0)?;
        let right = call.cpu_input(1)?;
        let mut out = call.cpu_output(0)?;
        let kept = if call.request(0) == OutputRequest::AddTo { 1.0 } else { 0.0 };
        // SAFETY: `outputs` has checked the shapes, so the strides stay within the three views.
        unsafe {
            matrixmultiply::sgemm(
                rows,
                inner,
                columns,
                1.0,
                left.as_ptr(),
                left_row,
                left_column,
                right.as_ptr(),
                right_row,
                right_column,
                kept,
                out.as_mut_ptr(),
                columns as isize,
                1,
            );
        }
        Ok(())
    }
}

/// From a table and the tokens: the table's row for each token of one time step.
pub struct Embed {
    pub time: usize,
}

impl Operator for Embed {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [table, tokens] = Spec::exactly(inputs)?;
        let [_, width] = table.axes(F32)?;
        let [_, batch] = tokens.axes(U32)?;
        Ok(vec![Spec::new(F32, [batch, width])?])
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let width = call.input(0)?.shape()[1];
        let batch = call.input(1)?.shape()[1];
        let table = call.cpu_input::<f32>(0)?;
        let tokens = call.cpu_input::<u32>(1)?;
        for (row, &token) in call.cpu_output(0)?.chunks_mut(width).zip(&tokens[self.time * batch..])
        {
            row.copy_from_slice(&table[token as usize * width..][..width]);
        }
        Ok(())
    }
}

/// From a table, the tokens and the gradient of [`Embed`]'s output: the gradient of the table.
pub struct EmbedGradient {
    pub time: usize,
}

impl Operator for EmbedGradient {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [table, _, gradient] = Spec::exactly(inputs)?;
        Embed { time: self.time }.outputs(&inputs[..2])?[0].expect(gradient)?;
        Ok(vec![table.clone()])
    }

    fn can_add_to(&self, _: usize) -> bool {
        true
    }

    fn resources(&self, _: Context) -> Vec<Request> {
        vec![Request::TempSpace]
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let width = call.input(0)?.shape()[1];
        let batch = call.input(1)?.shape()[1];
        let tokens = call.cpu_input::<u32>(1)?;
        let gradient = call.cpu_input::<f32>(2)?;
        let tokens = &tokens[self.time * batch..][..batch];
        let mut table = call.cpu_output::<f32>(0)?;
        if call.request(0) != OutputRequest::AddTo {
            table.fill(0.0);
        }
        // A token's rows are summed first and added once, so the bits do not depend on the request.
        let mut sum = call.resource(0)?.temp_space()?.cpu::<f32>([width])?;
        for (_, token) in
            tokens.iter().enumerate().filter(|&(at, token)| !tokens[..at].contains(token))
        {
            sum.fill(0.0);
            for (row, _) in gradient.chunks(width).zip(tokens).filter(|(_, other)| *other == token)
            {
                sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
            table[*token as usize * width..]
                .iter_mut()
                .zip(&*sum)
                .for_each(|(cell, sum)| *cell += sum);
        }
        Ok(())
    }
}

pub struct Tanh;

impl Operator for Tanh {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        elementwise::<1>(inputs)
    }

    fn in_place(&self, _: usize) -> Option<usize> {
        Some(0)
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        map_first_input(call, |value, _| tanh(value))
    }
}

/// Several times faster than the standard library's, and accurate enough near zero.
pub fn tanh(value: f32) -> f32 {
    1.0 - 2.0 / ((2.0 * value).exp() + 1.0)
}

/// From the gradient of [`Tanh`]'s output, and that output: the gradient of its input.
pub struct TanhGradient;

impl Operator for TanhGradient {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        elementwise::<2>(inputs)
    }

    fn in_place(&self, _: usize) -> Option<usize> {
        Some(0)
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let tanh = call.cpu_input::<f32>(1)?;
        map_first_input(call, |gradient, at| gradient * (1.0 - tanh[at] * tanh[at]))
    }
}

pub struct Multiply;

impl Operator for Multiply {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        elementwise::<2>(inputs)
    }

    fn in_place(&self, _: usize) -> Option<usize> {
        Some(0)
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let factors = call.cpu_input::<f32>(1)?;
        map_first_input(call, |value, at| value * factors[at])
    }
}

/// A dropout mask in the shape of its input.
pub struct Mask {
    pub rate: f64,
}

impl Operator for Mask {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        elementwise::<1>(inputs)
    }

    fn resources(&self, _: Context) -> Vec<Request> {
        vec![Request::Dropout("state".into())]
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let rate = if call.is_train() { self.rate } else { 0.0 };
        call.resource(0)?.dropout()?.mask(&mut call.output::<f32>(0)?, rate)
    }
}

/// From scores and the tokens: one time step's share of the mean loss, and the scores' gradient.
pub struct CrossEntropy {
    pub time: usize,
}

impl Operator for CrossEntropy {
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let [scores, tokens] = Spec::exactly(inputs)?;
        let [_, classes] = scores.axes(F32)?;
        let [_, batch] = tokens.axes(U32)?;
        Spec::new(F32, [batch, classes])?.expect(scores)?;
        Ok(vec![Spec::new(F64, [])?, scores.clone()])
    }

    fn in_place(&self, output: usize) -> Option<usize> {
        (output == 1).then_some(0)
    }

    fn run(&mut self, call: &Call) -> Result<()> {
        let classes = call.input(0)?.shape()[1];
        let batch = call.input(1)?.shape()[1];
        let tokens = call.cpu_input::<u32>(1)?;
        let mut rows = call.cpu_output::<f32>(1)?;
        if call.request(1) != OutputRequest::InPlace {
            rows.copy_from_slice(&call.cpu_input(0)?);
        }
        let weight = 1.0 / (tokens.len() - batch) as f32;
        let mut loss = 0.0;
        for (row, &target) in rows.chunks_mut(classes).zip(&tokens[self.time * batch..]) {
            softmax(row);
            loss -= f64::from(row[target as usize].max(f32::MIN_POSITIVE)).ln();
            row[target as usize] -= 1.0;
            row.iter_mut().for_each(|value| *value *= weight);
        }
        call.cpu_output(0)?[0] = loss * f64::from(weight);
        Ok(())
    }
}

pub fn softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= total);
}
