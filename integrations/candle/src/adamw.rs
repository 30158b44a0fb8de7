//! An optimizer whose state can be saved. candle's keeps its moments private.

use std::collections::{HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use parablob::{Error, ErrorKind, Result, State, Value};

use crate::variables::{Named, Pairs, named, state_of_named};

/// Takes the place of [`candle_nn::AdamW`], and gives the same bits.
///
/// It differs in one way: a tied variable, which [`VarMap::all_vars`] lists once for each of its
/// names, is updated once in a step.
#[derive(Debug)]
pub struct AdamW {
    slots: Vec<Slot>,
    params: ParamsAdamW,
    steps: u64,
}

#[derive(Debug)]
struct Slot {
    variable: Var,
    /// Running means of the gradient and of its square.
    moments: [Var; 2],
}

impl AdamW {
    /// The rate, the decays and the rest.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Changes them, from the next step on.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
    }

    /// The settings, the number of steps, and the moments under their variables' names. The moments
    /// are read when the state is saved, so make a new state for each save.
    ///
    /// # Errors
    /// [`Missing`](ErrorKind::Missing) if it updates a variable that `variables` lacks.
    pub fn state(&self, variables: &VarMap) -> Result<State> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        let [first, second] = self.moments(variables)?;
        Ok(State::from_iter([
            ("step", Value::from(self.steps)),
            ("lr", lr.into()),
            ("betas", (beta1, beta2).into()),
            ("eps", eps.into()),
            ("weight_decay", weight_decay.into()),
            ("exp_avg", state_of_named(&first)?.into()),
            ("exp_avg_sq", state_of_named(&second)?.into()),
        ]))
    }

    /// Takes up what [`state`](Self::state) gave, the settings included. It fails as that and
    /// [`load_into`](crate::load_into) do.
    pub fn restore(&mut self, state: &State, variables: &VarMap) -> Result<()> {
        let (beta1, beta2) = state.get("betas")?;
        let lr = state.get("lr")?;
        let eps = state.get("eps")?;
        let weight_decay = state.get("weight_decay")?;
        let steps = state.get("step")?;
        let [first, second] = self.moments(variables)?;
        let first = Pairs::of(&state.get("exp_avg")?, &first)?.complete()?;
        let second = Pairs::of(&state.get("exp_avg_sq")?, &second)?.complete()?;
        first.load()?;
        second.load()?;
        self.params = ParamsAdamW { lr, beta1, beta2, eps, weight_decay };
        self.steps = steps;
        Ok(())
    }

    fn moments(&self, variables: &VarMap) -> Result<[Named; 2]> {
        let by_id =
            named(variables).into_iter().rev().map(|(name, variable)| (variable.id(), name));
        let names: HashMap<_, _> = by_id.collect();
        let mut moments = [Named::new(), Named::new()];
        for slot in &self.slots {
            let Some(name) = names.get(&slot.variable.id()) else {
                let shape = slot.variable.dims();
                let cause =
                    format!("the optimizer has a variable of shape {shape:?} that the map lacks");
                return Err(Error::new(ErrorKind::Missing, cause));
            };
            for (all, moment) in moments.iter_mut().zip(&slot.moments) {
                all.insert(name.clone(), moment.clone());
            }
        }
        Ok(moments)
    }
}

impl Slot {
    /// Each operation rounds, so their order is what makes the bits candle's.
    fn update(
        &self,
        gradient: &Tensor,
        params: &ParamsAdamW,
        steps: u64,
    ) -> candle_core::Result<()> {
        let advance = |moment: &Var, decay: f64, sample: &Tensor| {
            moment.set(&moment.affine(decay, 0.0)?.add(&sample.affine(1.0 - decay, 0.0)?)?)?;
            moment.affine(1.0 / (1.0 - decay.powi(steps as i32)), 0.0)
        };
        let mean = advance(&self.moments[0], params.beta1, gradient)?;
        let spread = advance(&self.moments[1], params.beta2, &gradient.sqr()?)?.sqrt()?;
        let change = mean.div(&spread.affine(1.0, params.eps)?)?.affine(params.lr, 0.0)?;
        let decayed = self.variable.affine(1.0 - params.lr * params.weight_decay, 0.0)?;
        self.variable.set(&decayed.sub(&change)?)
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(mut variables: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        let mut seen = HashSet::new();
        variables.retain(|variable| variable.dtype().is_float() && seen.insert(variable.id()));
        let slot = |variable: Var| {
            let zeros = || Var::zeros(variable.shape(), variable.dtype(), variable.device());
            Ok(Slot { moments: [zeros()?, zeros()?], variable })
        };
        let slots = variables.into_iter().map(slot).collect::<candle_core::Result<_>>()?;
        Ok(Self { slots, params, steps: 0 })
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        self.steps += 1;
        self.slots.iter().try_for_each(|slot| match gradients.get(&slot.variable) {
            Some(gradient) => slot.update(gradient, &self.params, self.steps),
            None => Ok(()),
        })
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.params.lr = rate;
    }
}
