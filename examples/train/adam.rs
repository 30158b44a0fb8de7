//! A parameter with Adam's state.

use parablob::{Blob, Result};
use serde::{Deserialize, Serialize};

const RATE: f32 = 0.004;
const DECAYS: [f32; 2] = [0.9, 0.99];

#[derive(Serialize, Deserialize)]
pub struct Parameter {
    pub value: Blob<f32>,
    /// Running means of the gradient and of its square.
    pub moments: [Blob<f32>; 2],
}

impl Parameter {
    pub fn zeros(shape: [usize; 2]) -> Result<Self> {
        Ok(Self { value: Blob::zeros(shape)?, moments: [Blob::zeros(shape)?, Blob::zeros(shape)?] })
    }

    /// `step` counts from 1.
    pub fn update(&mut self, gradient: &Blob<f32>, step: u64) -> Result<()> {
        let [unbias_first, unbias_second] =
            DECAYS.map(|decay| 1.0 / (1.0 - decay.powf(step as f32)));
        let [first, second] = &mut self.moments;
        let mut first = first.mutable_cpu_data()?;
        let mut second = second.mutable_cpu_data()?;
        let mut values = self.value.mutable_cpu_data()?;
        let gradient = gradient.cpu_data()?;
        for (((value, first), second), gradient) in
            values.iter_mut().zip(&mut *first).zip(&mut *second).zip(&*gradient)
        {
            *first += (1.0 - DECAYS[0]) * (gradient - *first);
            *second += (1.0 - DECAYS[1]) * (gradient * gradient - *second);
            *value -= RATE * *first * unbias_first / ((*second * unbias_second).sqrt() + 1e-8);
        }
        Ok(())
    }
}
